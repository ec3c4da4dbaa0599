//! The gRPC contracts that holdfast speaks, generated from `contracts/`.

// Upstream's names and shapes decide these, not us.
#![allow(clippy::large_enum_variant, clippy::enum_variant_names)]

pub mod pod;
mod redact;

/// The container runtime interface, as of Kubernetes 1.34. Clients only.
pub mod cri {
    tonic::include_proto!("runtime.v1");
}

/// containerd's event stream and leases. Clients only.
pub mod containerd {
    pub use self::events::TaskExit;
    pub use self::services::events::v1::{SubscribeRequest, events_client};
    pub use self::services::leases::v1 as leases;
    pub use self::types::Envelope;

    // The generated code finds its neighbours by the package's path.
    mod events {
        tonic::include_proto!("containerd.events");
    }
    mod types {
        tonic::include_proto!("containerd.types");
    }
    mod services {
        pub mod events {
            pub mod v1 {
                tonic::include_proto!("containerd.services.events.v1");
            }
        }
        pub mod leases {
            pub mod v1 {
                tonic::include_proto!("containerd.services.leases.v1");
            }
        }
    }
}

/// The Identity, Controller and Node services of a storage driver.
pub mod csi {
    tonic::include_proto!("csi.v1");
}

/// How a plugin in `plugins_registry/` introduces itself.
pub mod registration {
    tonic::include_proto!("pluginregistration");
}

/// Device plugins.
pub mod device {
    tonic::include_proto!("v1beta1");
}

/// Drivers of dynamically allocated devices.
pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}

/// The health of those devices. Its package is called `v1`, like the next, and so they are generated together.
pub mod dra_health {
    pub use super::pod_resources::{
        DeviceHealth, DeviceIdentifier, HealthStatus, NodeWatchResourcesRequest, NodeWatchResourcesResponse,
        dra_resource_health_client, dra_resource_health_server,
    };
}

/// The pod-resources socket.
pub mod pod_resources {
    tonic::include_proto!("v1");
}

/// The pods socket.
pub mod pods {
    tonic::include_proto!("v1alpha1");
}

/// gRPC probes.
pub mod health {
    tonic::include_proto!("grpc.health.v1");
}
