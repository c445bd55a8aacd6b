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
    /// The most that counting its input could take off these. None if it cannot be counted.
    pub count_saves: Option<Money>,
}

impl Need {
    pub fn exactly(amount: Money) -> Self {
        Self { least: amount, comfortable: amount, full: amount, count_saves: None }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// Neither spent nor reserved.
    pub free: Money,
    /// What would be free if every call in flight turned out to cost nothing.
    pub unspent: Money,
}

impl Room {
    pub fn of(budget: Money, spent: Money, reserved: Money) -> Self {
        Self { free: budget - spent - reserved, unspent: budget - spent }
    }
}

/// How long a call has waited.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum WaitPhase {
    /// It would rather wait than take less than a comfortable limit.
    Early,
    /// It still would while half of the budget is unspent.
    Late,
    TimedOut,
}

impl WaitPhase {
    /// As `tollgate_share` in PostgreSQL takes it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Early => "early",
            Self::Late => "late",
            Self::TimedOut => "timed_out",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Share {
    Grant(Money),
    Wait,
    Count,
    Refuse,
}

pub fn share(need: Need, room: Room, budget: Money, phase: WaitPhase) -> Share {
    let others_in_flight = room.free < room.unspent;
    let part_of = |amount: Money, divisor| Money::from_nanos(amount.nanos() / divisor);
    // In a run that is seen to work in parallel, one call leaves room for the next ones.
    let is_small = need.full == need.comfortable || need.full <= part_of(room.free, 4);
    if need.full <= room.free && (is_small || !others_in_flight) {
        return Share::Grant(need.full);
    }
    let spare = room.free - need.least;
    if need.comfortable <= room.free {
        let fair = need.least + part_of(spare, if others_in_flight { 8 } else { 4 });
        let amount = fair.clamp(need.comfortable, need.full.max(need.comfortable));
        let is_worth_counting = need.count_saves.is_some_and(|saving| saving > part_of(amount, 4));
        return if is_worth_counting { Share::Count } else { Share::Grant(amount) };
    }
    if need.count_saves.is_some() {
        return Share::Count;
    }
    if need.least > room.unspent {
        return Share::Refuse;
    }
    if !others_in_flight {
        return Share::Grant(room.free);
    }
    // What is left would cut an ordinary reply, and the calls in flight will give some back.
    let must_not_cut = room.unspent >= part_of(budget, 2);
    match phase {
        WaitPhase::Early => Share::Wait,
        _ if need.least <= room.free && !must_not_cut => Share::Grant(need.least + part_of(spare, 2)),
        WaitPhase::Late => Share::Wait,
        WaitPhase::TimedOut => Share::Refuse,
    }
}
