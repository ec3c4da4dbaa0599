//! Every test that needs real parts. They share one cluster, so they are one program.

// A panic is how a test fails.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod addons;
mod addresses;
mod admission;
mod bad_input;
mod built_in_network;
mod bundled_cni;
mod bundled_csi;
mod certificates;
mod cgroups;
mod chaos;
mod check;
mod claims;
mod clocks;
mod cloud;
mod collection;
mod containers;
mod csi_driver;
mod damage;
mod devices;
mod dns;
mod doctor;
mod dra;
mod eviction;
mod faults;
mod faults_runtime;
mod faults_volumes;
mod harness;
mod images;
mod joining;
mod lifecycle;
mod local_api;
mod local_changes;
mod logging;
mod manual;
mod neighbours;
mod network;
mod network_policy;
mod newer_fields;
mod node;
mod node_options;
mod offline;
mod offline_images;
mod pod_certificates;
mod pod_options;
mod pod_spec;
mod policies;
mod private_images;
mod probes;
mod reconnection;
mod refusal;
mod registry;
mod released;
mod releases;
mod renewal;
mod reports;
mod restart_rules;
mod restore;
mod sandbox;
mod server;
mod services;
mod settings;
mod shim;
mod shipped;
mod sidecars;
mod sources;
mod stalls;
mod stats;
mod stopping;
mod storage;
mod takeover;
mod tolerations;
mod volumes;
mod watchdog;
mod whole;

fn main() {
    let suites = [
        // It waits for minutes, so it starts first.
        renewal::tests(),
        chaos::tests(),
        reconnection::tests(),
        restore::tests(),
        releases::tests(),
        stalls::tests(),
        clocks::tests(),
        addons::tests(),
        tolerations::tests(),
        sidecars::tests(),
        dra::tests(),
        addresses::tests(),
        admission::tests(),
        bad_input::tests(),
        bundled_csi::tests(),
        built_in_network::tests(),
        bundled_cni::tests(),
        cgroups::tests(),
        certificates::tests(),
        check::tests(),
        claims::tests(),
        cloud::tests(),
        collection::tests(),
        containers::tests(),
        csi_driver::tests(),
        csi_driver::crashes::tests(),
        damage::tests(),
        devices::tests(),
        dns::tests(),
        doctor::tests(),
        eviction::tests(),
        faults::tests(),
        faults_runtime::tests(),
        faults_volumes::tests(),
        stats::tests(),
        harness::tests(),
        images::tests(),
        joining::tests(),
        lifecycle::tests(),
        local_api::tests(),
        logging::tests(),
        manual::tests(),
        local_changes::apply::tests(),
        local_changes::containers::tests(),
        local_changes::hold::tests(),
        local_changes::images::tests(),
        neighbours::tests(),
        network::tests(),
        network_policy::tests(),
        newer_fields::tests(),
        node::tests(),
        node_options::tests(),
        offline::tests(),
        offline_images::tests(),
        pod_certificates::tests(),
        pod_options::tests(),
        pod_spec::tests(),
        policies::tests(),
        private_images::tests(),
        probes::tests(),
        refusal::tests(),
        registry::tests(),
        released::tests(),
        restart_rules::tests(),
        sandbox::tests(),
        reports::status::tests(),
        reports::stuck::tests(),
        reports::terminal::tests(),
        server::tests(),
        server::limits::tests(),
        services::tests(),
        services::neighbours::tests(),
        settings::tests(),
        shim::tests(),
        shipped::deploy::tests(),
        shipped::packages::tests(),
        sources::tests(),
        stopping::tests(),
        storage::csi::tests(),
        storage::flex::tests(),
        storage::kinds::tests(),
        storage::standalone::tests(),
        takeover::tests(),
        volumes::tests(),
        watchdog::tests(),
        whole::tests(),
    ];
    holdfast_tests::runner::main(suites.into_iter().flatten())
}
