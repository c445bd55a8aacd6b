//! The console's files, built into the binary. They hold no data: the page asks the API for all that it shows.

pub mod links;

use axum::Router;
use axum::response::Html;
use axum::routing::get;
use http::StatusCode;
use http::header::CONTENT_TYPE;

const PAGE: Html<&str> = Html(include_str!("assets/index.html"));
/// The addresses that `assets/app.js` has a page for.
const PAGES: &[&str] = &[
    "/",
    "/approvals/{id}",
    "/runs",
    "/runs/{id}",
    "/spend",
    "/audit",
    "/tools",
    super::auth::oidc::RETURN_PATH,
];

macro_rules! assets {
    ($($name:literal),* $(,)?) => { &[$((concat!("/assets/", $name), include_str!(concat!("assets/", $name)))),*] };
}

#[rustfmt::skip]
const ASSETS: &[(&str, &str)] = assets![
    "account.css", "account.js",
    "api.js", "app.js", "audit.js", "base.css", "card.js", "chart.js", "dom.js", "endings.js", "format.js",
    "icon.svg", "keyboard.js", "labels.js", "pages.css", "pending.js", "queue.js", "reason.js", "records.js",
    "request.js", "run.js", "runs.js", "sign-in.js", "tools.js",
    "spend.css", "spend.js", "spend-chart.js", "spend-data.js",
    "filters.js", "finding.css", "stale.js",
];

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let pages = PAGES.iter().fold(Router::new(), |router, path| router.route(path, get(PAGE)));
    let with_asset = |router: Router<S>, &(path, text): &(&str, &'static str)| {
        let kind = match path.rsplit('.').next() {
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/javascript; charset=utf-8",
        };
        router.route(path, get(([(CONTENT_TYPE, kind)], text)))
    };
    ASSETS.iter().fold(pages, with_asset).fallback((StatusCode::NOT_FOUND, PAGE))
}
