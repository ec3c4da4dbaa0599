//! containerd keeps the layers of an interrupted pull or import under a lease for a day. After a power cut their files may
//! be empty, and the next pull would take them for whole ones. CRI cannot reach them, as they belong to no image.

use holdfast_proto::containerd::leases::leases_client::LeasesClient;
use holdfast_proto::containerd::leases::{DeleteRequest, ListRequest};
use tonic::Request;
use tonic::metadata::MetadataValue;

use super::Runtime;
use crate::Error;

/// The leases of sandboxes do not expire.
const EXPIRING: &str = r#"labels."containerd.io/gc.expire""#;

fn for_pods<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("containerd-namespace", MetadataValue::from_static("k8s.io"));
    request
}

impl Runtime {
    /// A pull that is under way loses its lease too, and is tried again.
    pub async fn drop_unfinished_layers(&self) -> Result<(), Error> {
        let state = self.state.borrow().clone();
        state.health?;
        if state.name != "containerd" {
            return Ok(());
        }
        let mut client = LeasesClient::new(self.channel.clone());
        let listed =
            self.ask("ListLeases", client.list(for_pods(ListRequest { filters: vec![EXPIRING.into()] }))).await?;
        for lease in listed.leases {
            self.ask("DeleteLease", client.delete(for_pods(DeleteRequest { id: lease.id, sync: true }))).await?;
        }
        Ok(())
    }
}
