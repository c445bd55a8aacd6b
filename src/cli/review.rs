//! `tollgate review`.

use anyhow::{Result, ensure};
use serde_json::json;

use super::output::Output;
use crate::base::tasks;
use crate::base::text::visible;
use crate::launch::{ask, review};
use crate::sandbox::review::Review;
use crate::sandbox::view::own_directories;

pub async fn execute(output: Output) -> Result<u8> {
    super::outside_run("review its own changes")?;
    let (directory, closed) = (std::env::current_dir()?, own_directories()?);
    let found = tasks::run_blocking(|| Review::of_project(&directory, &closed))?;
    if !found.proposals().is_empty() && !output.json && ask::person_is_there() {
        ensure!(
            !found.is_project_in_use(),
            "a run is going on in this project, and would set aside what you accept. Review when it has ended"
        );
        return review::on_request(found).await.map(|()| 0);
    }
    let listed = Vec::from_iter(found.proposals().iter().map(|it| review::describe(it, found.project())));
    let as_json = Vec::from_iter(listed.iter().map(|(path, place)| json!({"path": path, "where": place})));
    output.show(&as_json, |_| {
        let lines = listed.iter().map(|(path, place)| format!("{}: {}\n", visible(path), visible(place)));
        let last = if listed.is_empty() {
            "There is nothing to review."
        } else {
            "To answer, run this on a terminal."
        };
        String::from_iter(lines) + last
    })
}
