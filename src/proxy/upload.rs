//! An upload that is still streaming when its run gains a mark. What the agent has just read could go out in it,
//! so it is judged again before any more is sent.

use std::sync::Arc;

use http_body_util::{BodyExt, StreamBody};

use super::call::Call;
use super::exchange::Exchange;
use super::gate::Gate;
use super::judge::{self, Judged};
use crate::base::body::{Body, BodyError};
use crate::policy::Decision;
use crate::run::Run;

struct Upload {
    body: Body,
    gate: Arc<Gate>,
    run: Arc<Run>,
    /// The call without its body.
    call: Call,
    permitted: Decision,
    marks: Vec<String>,
}

/// Does nothing unless a rule on this call read the run's marks. Must come before any key is swapped in.
pub fn watch(exchange: &Exchange, call: &mut Call, judged: &Judged) {
    let Some(progress) = &judged.progress else { return };
    let mut again = Call::again(call.head.clone(), call.target.clone(), bytes::Bytes::new());
    (again.is_metered, again.carried.tools) = (call.is_metered, call.carried.tools.clone());
    call.map_stream(|body| {
        let marks = progress.marks.keys().chain(&judged.decision.marks).cloned().collect();
        let (gate, run) = (exchange.gate.clone(), exchange.run.clone());
        let upload = Upload { body, gate, run, call: again, permitted: judged.decision.clone(), marks };
        let next = |mut upload: Upload| async move {
            let Some(frame) = upload.body.frame().await.transpose()? else { return Ok(None) };
            upload.check().await.map(|()| Some((frame, upload)))
        };
        StreamBody::new(futures_util::stream::try_unfold(upload, next)).boxed_unsync()
    });
}

impl Upload {
    /// Reads the store each time: a mark is committed before the agent sees a byte of what caused it.
    async fn check(&mut self) -> Result<(), BodyError> {
        let marks = judge::read_progress(&self.gate, &self.run).await.map_err(BodyError::other)?.marks;
        let Some(new) = marks.keys().find(|mark| !self.marks.contains(mark)) else { return Ok(()) };
        let now =
            judge::decide(&self.gate, &self.run, &mut self.call).await.map_err(BodyError::other)?.decision;
        if !now.upholds(&self.permitted) {
            return Err(BodyError::other(format!(
                "the run was marked {new:?} during the upload, and {} stops it",
                now.author()
            )));
        }
        self.marks = marks.into_keys().collect();
        Ok(())
    }
}
