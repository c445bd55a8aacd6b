//! The proxy inside the test's own process, where the clock can be stopped and a call can be paused at any wait.

mod clock;
mod every_wait;
mod harness;
mod leaving;

use self::harness::*;
use crate::support::*;
