//! The calls that a double has had, and the faults that it is to show.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde_json::Value;
use tonic::Status;

use crate::lock;
use crate::shell::find;

/// How a method misbehaves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// It answers `INTERNAL: failing on request` and does nothing.
    Fail,
    /// It answers `NOT_FOUND` and does nothing.
    Deny,
    /// It waits until the fault is lifted.
    Hang,
}

/// Methods go by their gRPC names, such as `NodeStageVolume`.
#[derive(Clone, Default)]
pub struct Script(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    calls: Vec<(&'static str, Value)>,
    faults: HashMap<&'static str, Fault>,
}

impl Script {
    /// Makes a method misbehave until it is healed.
    pub fn inject(&self, method: &'static str, fault: Fault) {
        lock(&self.0).faults.insert(method, fault);
    }

    /// Lifts a method's fault, which also releases the calls that hang.
    pub fn heal(&self, method: &str) {
        lock(&self.0).faults.remove(method);
    }

    /// The requests that a method has had, oldest first.
    pub fn calls(&self, method: &str) -> Vec<Value> {
        lock(&self.0).calls.iter().filter(|call| call.0 == method).map(|call| call.1.clone()).collect()
    }

    /// The order in which these methods were called.
    pub fn order(&self, methods: &[&str]) -> Vec<&'static str> {
        lock(&self.0).calls.iter().map(|call| call.0).filter(|method| methods.contains(method)).collect()
    }

    /// Waits for a method's call of this number, counted from one, and returns the request.
    #[track_caller]
    pub fn await_call(&self, method: &str, number: usize) -> Value {
        find(&format!("call {number} of {method}"), || self.calls(method).into_iter().nth(number - 1))
    }

    /// Records a call, and plays its fault.
    pub(super) async fn arrive(&self, method: &'static str, request: Value) -> Result<(), Status> {
        lock(&self.0).calls.push((method, request));
        loop {
            let fault = lock(&self.0).faults.get(method).copied();
            match fault {
                None => return Ok(()),
                Some(Fault::Fail) => return Err(Status::internal("failing on request")),
                Some(Fault::Deny) => return Err(Status::not_found("no such thing")),
                Some(Fault::Hang) => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        }
    }
}
