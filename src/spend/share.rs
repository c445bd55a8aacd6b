//! How much of a budget one call gets. Pure arithmetic.

use crate::base::money::Money;

/// What a call would cost at worst, at three output limits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Need {
    /// At the lowest useful output limit.
    pub least: Money,
    /// At a limit that few replies reach.
    pub comfortable: Money,
    /// At the limit that it asked for.
    pub full: Money,
    /// Whether counting its input could still bring these down.
    pub countable: bool,
}

impl Need {
    pub fn exactly(amount: Money) -> Self {
        Self { least: amount, comfortable: amount, full: amount, countable: false }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// Neither spent nor reserved.
    pub free: Money,
    /// What would be free if every call in flight turned out to cost nothing.
    pub unspent: Money,
}

/// How long a call has waited.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitPhase {
    /// It waits for room for its own output limit.
    ForFullLimit,
    /// It accepts a lower output limit, and waits only if even that does not fit.
    ForLowestLimit,
    TimedOut,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Share {
    Grant(Money),
    Wait,
    Count,
    Refuse,
}

pub fn share(need: Need, room: Room, phase: WaitPhase) -> Share {
    let others_in_flight = room.free < room.unspent;
    if need.full <= room.free {
        return Share::Grant(need.full);
    }
    if phase == WaitPhase::ForFullLimit && need.full <= room.unspent {
        return Share::Wait;
    }
    if need.countable {
        return Share::Count;
    }
    if need.least > room.free {
        let could_fit = need.least <= room.unspent && phase != WaitPhase::TimedOut;
        return if could_fit { Share::Wait } else { Share::Refuse };
    }
    // A quarter of what is spare, or an eighth in a run that is seen to work in parallel, leaves room for its other
    // calls. Up to half is taken to reach a comfortable limit.
    let spare = (room.free - need.least).nanos();
    let part = |divisor| need.least + Money::from_nanos(spare / divisor);
    let amount = part(if others_in_flight { 8 } else { 4 }).max(need.comfortable.min(part(2)));
    if amount < need.comfortable && others_in_flight && phase == WaitPhase::ForFullLimit {
        Share::Wait
    } else {
        Share::Grant(amount)
    }
}
