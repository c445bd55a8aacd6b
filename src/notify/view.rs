//! An approval as a service outside Tollgate may see it.

use crate::approval::Approval;
use crate::base::redact::Redacted;

/// No notice shows a request with a longer body.
const MAX_BODY: usize = 64 << 10;

pub struct View {
    pub approval: Redacted<Approval>,
    /// Whether masking hid a part of the URL or body. An agent chooses the names of its fields, so that part
    /// may be what the call is really about.
    pub hides_content: bool,
}

impl View {
    pub fn of(mut whole: Approval) -> serde_json::Result<Self> {
        whole.request.take_if(|request| request.body.len() > MAX_BODY);
        let approval = Redacted::new(&whole)?;
        let requests = whole.request.as_ref().zip(approval.request.as_ref());
        let hides_content =
            requests.is_some_and(|(whole, masked)| whole.url != masked.url || whole.body != masked.body);
        Ok(Self { approval, hides_content })
    }
}
