//! Keeps a run within its money and tokens, however many requests are under way.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use hyper::StatusCode;
use tokio::sync::Notify;

use super::prices::{Prices, Rates};
use super::usage::{Demand, Tally};
use crate::journal::event::Charge;
use crate::journal::{Event, Journal};

pub struct Budget {
    pub(super) journal: Journal,
    prices: Prices,
    /// The worst case of each request that is under way.
    reserved: Mutex<HashMap<u64, Charge>>,
    released: Notify,
}

impl Budget {
    pub fn new(journal: Journal, prices: Prices) -> Self {
        Self { journal, prices, reserved: Mutex::default(), released: Notify::new() }
    }

    /// `None` once the budget is spent. A request waits only while those under way could spend the
    /// rest, so the limit is passed by one reply at most.
    pub(super) async fn admit(self: &Arc<Self>, demand: &Demand) -> Result<Option<Meter>> {
        let rates = self.rates_for(demand)?;
        loop {
            let released = self.released.notified();
            {
                let mut reserved = self.reserved();
                let (is_spent, could_be_spent, request) = self.journal.read(|state| {
                    let mut worst = state.settled;
                    reserved.values().for_each(|charge| worst += *charge);
                    let settings = &state.start.settings;
                    (
                        state.settled.reaches_limit(settings),
                        worst.reaches_limit(settings),
                        state.requests + 1,
                    )
                });
                if is_spent {
                    return Ok(None);
                }
                if !could_be_spent {
                    let charge = |usage| rates.map(|rates| rates.charge(usage)).unwrap_or_default();
                    self.journal.record(Event::ModelRequested {
                        request,
                        estimate: charge(demand.if_lost()),
                    })?;
                    reserved.insert(request, charge(demand.worst_case()));
                    let (budget, demand, sent) = (self.clone(), demand.clone(), Instant::now());
                    return Ok(Some(Meter {
                        budget,
                        request,
                        demand,
                        rates,
                        sent,
                        stalled: Duration::ZERO,
                        status: None,
                        tally: Tally::default(),
                    }));
                }
            }
            released.await;
        }
    }

    fn rates_for(&self, demand: &Demand) -> Result<Option<Rates>> {
        let Some(model) = &demand.model else { return Ok(None) };
        let known = self.prices.rates(model);
        if known.is_none() {
            let text = format!(
                "the price of `{model}` is not known, so it is charged at the highest known rate; set it in prices.toml"
            );
            self.journal.warn(text)?;
        }
        Ok(known.or_else(|| Some(self.prices.highest())))
    }

    fn reserved(&self) -> MutexGuard<'_, HashMap<u64, Charge>> {
        self.reserved.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// One request under way. Dropping it charges the run, however the exchange ended.
pub struct Meter {
    budget: Arc<Budget>,
    request: u64,
    demand: Demand,
    /// `None` if it is free.
    rates: Option<Rates>,
    sent: Instant,
    /// The time in which the provider had stalled, and so wrote nothing.
    pub stalled: Duration,
    pub status: Option<StatusCode>,
    pub tally: Tally,
}

impl Meter {
    /// For a request that the provider did not take, or refused inside a reply.
    pub fn waive(&mut self) {
        self.rates = None;
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let usage =
            self.tally.total(&self.demand, self.sent.elapsed().saturating_sub(self.stalled));
        // A provider may answer with another model than the one that was asked for.
        let served = self.tally.model.as_ref().and_then(|model| self.budget.prices.rates(model));
        let charge =
            self.rates.map(|asked| served.unwrap_or(asked).charge(usage)).unwrap_or_default();
        let mut reserved = self.budget.reserved();
        let status = self.status.map(|status| status.as_u16());
        // If this cannot be written, neither can the next request, which is then not sent.
        let _ = self.budget.journal.record(Event::ModelReplied {
            request: self.request,
            status,
            charge,
        });
        reserved.remove(&self.request);
        self.budget.released.notify_waiters();
    }
}
