//! Keeps a run within its money and tokens, however many requests are under way.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::Result;
use hyper::StatusCode;
use tokio::sync::Notify;

use super::Prices;
use super::prices::Rates;
use super::usage::{RequestEstimate, Usage, UsageCounter};
use crate::domain::Charge;
use crate::journal::{Event, Journal};

/// Reserves each request's worst-case cost before it is sent, and charges the real cost after.
pub struct Budget {
    pub(super) journal: Journal,
    prices: Prices,
    /// The worst case of each request that is under way.
    reserved: Mutex<HashMap<u64, Charge>>,
    /// Wakes the requests that wait for a reservation to end.
    released: Notify,
}

/// Whether the budget allows another request.
enum Availability {
    Spent,
    /// The requests under way could spend the rest.
    Reserved,
    Available {
        next_request: u64,
    },
}

impl Budget {
    pub fn new(journal: Journal, prices: Prices) -> Self {
        Self { journal, prices, reserved: Mutex::default(), released: Notify::new() }
    }

    /// Reserves a request's cost, or returns `None` if the budget is spent. It waits only while the
    /// requests under way could spend the rest, so the limit is passed by one reply at most.
    pub(super) async fn reserve(
        self: &Arc<Self>,
        estimate: &RequestEstimate,
    ) -> Result<Option<Meter>> {
        let rates = self.rates_for(estimate)?;
        loop {
            let released = self.released.notified();
            {
                let mut reserved = self.reserved();
                match self.availability(&reserved) {
                    Availability::Spent => return Ok(None),
                    Availability::Reserved => {}
                    Availability::Available { next_request: request } => {
                        self.journal.record(Event::ModelRequested {
                            request,
                            estimate: charge_at(rates, estimate.if_lost()),
                        })?;
                        reserved.insert(request, charge_at(rates, estimate.worst_case()));
                        return Ok(Some(Meter::new(
                            self.clone(),
                            request,
                            estimate.clone(),
                            rates,
                        )));
                    }
                }
            }
            released.await;
        }
    }

    fn availability(&self, reserved: &HashMap<u64, Charge>) -> Availability {
        self.journal.read(|state| {
            let settings = &state.header.settings;
            let mut worst_case = state.charged;
            for charge in reserved.values() {
                worst_case += *charge;
            }
            if state.charged.reaches_limit(settings) {
                Availability::Spent
            } else if worst_case.reaches_limit(settings) {
                Availability::Reserved
            } else {
                Availability::Available { next_request: state.requests + 1 }
            }
        })
    }

    /// The rates of the request's model, or `None` if the request is free.
    fn rates_for(&self, estimate: &RequestEstimate) -> Result<Option<Rates>> {
        let Some(model) = &estimate.model else { return Ok(None) };
        if let Some(rates) = self.prices.rates(model) {
            return Ok(Some(rates));
        }
        self.journal.warn(format!(
            "the price of `{model}` is not known, so it is charged at the highest known rate; set it in prices.toml"
        ))?;
        Ok(Some(self.prices.highest()))
    }

    fn reserved(&self) -> MutexGuard<'_, HashMap<u64, Charge>> {
        self.reserved.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What `usage` costs. Without rates it is free.
fn charge_at(rates: Option<Rates>, usage: Usage) -> Charge {
    match rates {
        Some(rates) => rates.charge(usage),
        None => Charge::default(),
    }
}

/// Measures one request under way. Dropping it charges the run, however the exchange ended.
pub struct Meter {
    budget: Arc<Budget>,
    request: u64,
    estimate: RequestEstimate,
    /// `None` if it is free.
    rates: Option<Rates>,
    sent: Instant,
    /// The time in which the provider had stalled, and so wrote nothing.
    pub stalled: Duration,
    pub status: Option<StatusCode>,
    pub counter: UsageCounter,
}

impl Meter {
    fn new(
        budget: Arc<Budget>,
        request: u64,
        estimate: RequestEstimate,
        rates: Option<Rates>,
    ) -> Self {
        Self {
            budget,
            request,
            estimate,
            rates,
            sent: Instant::now(),
            stalled: Duration::ZERO,
            status: None,
            counter: UsageCounter::default(),
        }
    }

    /// Charges nothing for the request: the provider did not accept it, or refused inside a reply.
    pub fn make_free(&mut self) {
        self.rates = None;
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        let usage =
            self.counter.total(&self.estimate, self.sent.elapsed().saturating_sub(self.stalled));
        // A provider may answer with another model than the one that was asked for.
        let served = self.counter.model.as_ref().and_then(|model| self.budget.prices.rates(model));
        let charge = match self.rates {
            Some(requested) => served.unwrap_or(requested).charge(usage),
            None => Charge::default(),
        };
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
