//! The Controller service. Each node's driver controls its own pool.

use holdfast_proto::csi::controller_server::Controller;
use holdfast_proto::csi::controller_service_capability::{Rpc, Type, rpc};
use holdfast_proto::csi::volume_content_source::{self as source, SnapshotSource, VolumeSource};
use holdfast_proto::csi::*;
use tonic::{Code, Request};

use super::{Answer, Service};
use crate::driver::Driver;
use crate::error::{Result, fail, required};
use crate::handle::Handle;
use crate::pool::{Entry, Origin, Shelf};
use crate::terms::{Access, Range, check_keys, format_for, page};
use crate::volumes::Order;

fn volume(driver: &Driver, entry: Entry) -> Option<Volume> {
    let source = entry.record.origin.map(|origin| match origin {
        Origin::Volume(it) => source::Type::Volume(VolumeSource { volume_id: it.to_string() }),
        Origin::Snapshot(it) => source::Type::Snapshot(SnapshotSource { snapshot_id: it.to_string() }),
    });
    Some(Volume {
        capacity_bytes: entry.size.cast_signed(),
        volume_id: entry.handle.to_string(),
        volume_context: Default::default(),
        content_source: source.map(|it| VolumeContentSource { r#type: Some(it) }),
        accessible_topology: vec![driver.topology()],
    })
}

fn source_of(snapshot: &Entry) -> &str {
    match &snapshot.record.origin {
        Some(Origin::Volume(handle)) => handle.as_str(),
        _ => "",
    }
}

fn snapshot(entry: &Entry) -> Option<Snapshot> {
    Some(Snapshot {
        size_bytes: entry.size.cast_signed(),
        snapshot_id: entry.handle.to_string(),
        source_volume_id: source_of(entry).into(),
        creation_time: Some(entry.record.created.into()),
        ready_to_use: true,
    })
}

fn create(driver: &Driver, call: CreateVolumeRequest) -> Result<CreateVolumeResponse> {
    let handle = Handle::of_name(required("name", &call.name)?);
    if call.volume_capabilities.is_empty() {
        return fail(Code::InvalidArgument, "volume_capabilities is missing");
    }
    check_keys(&call.parameters, &[])?;
    check_keys(&call.mutable_parameters, &[])?;
    let places = call.accessibility_requirements.unwrap_or_default().requisite;
    if !places.is_empty() && !places.iter().any(|place| driver.is_at(place)) {
        return fail(Code::ResourceExhausted, format!("this driver makes volumes only on node {}", driver.node));
    }
    let origin = match call.volume_content_source.map(|it| it.r#type) {
        None => None,
        Some(None) => return fail(Code::InvalidArgument, "volume_content_source names nothing"),
        Some(Some(source::Type::Volume(it))) => {
            Some(Origin::Volume(Shelf::Volumes.handle("volume_id", &it.volume_id)?))
        }
        Some(Some(source::Type::Snapshot(it))) => {
            Some(Origin::Snapshot(Shelf::Snapshots.handle("snapshot_id", &it.snapshot_id)?))
        }
    };
    let range = Range::of(call.capacity_range)?;
    let uses = Access::all(&call.volume_capabilities)?;
    Ok(CreateVolumeResponse {
        volume: volume(driver, driver.create(&Order { handle, range, uses, origin, provisional: false })?),
    })
}

fn validate(driver: &Driver, call: ValidateVolumeCapabilitiesRequest) -> Result<ValidateVolumeCapabilitiesResponse> {
    let ValidateVolumeCapabilitiesRequest { volume_id, volume_capabilities, parameters } = call;
    if volume_capabilities.is_empty() {
        return fail(Code::InvalidArgument, "volume_capabilities is missing");
    }
    let format = driver.pool.get(Shelf::Volumes, &Shelf::Volumes.handle("volume_id", &volume_id)?)?.record.format;
    let verdict = Access::all(&volume_capabilities).and_then(|uses| format_for(&uses, Some(format), format));
    Ok(match verdict.and(check_keys(&parameters, &[])) {
        Ok(()) => {
            let confirmed = validate_volume_capabilities_response::Confirmed { volume_capabilities, parameters };
            ValidateVolumeCapabilitiesResponse { confirmed: Some(confirmed), message: String::new() }
        }
        Err(error) => ValidateVolumeCapabilitiesResponse { confirmed: None, message: error.message },
    })
}

fn capacity(driver: &Driver, call: GetCapacityRequest) -> Result<GetCapacityResponse> {
    // A question about capacity may leave out the access mode.
    let mode = volume_capability::access_mode::Mode::SingleNodeWriter.into();
    let mut capabilities = call.volume_capabilities;
    for capability in capabilities.iter_mut().filter(|it| it.access_mode.is_none_or(|it| it.mode == 0)) {
        capability.access_mode = Some(volume_capability::AccessMode { mode });
    }
    let format = Access::all(&capabilities).and_then(|uses| format_for(&uses, None, driver.default_format)).ok();
    let is_served = format.is_some() && call.accessible_topology.is_none_or(|place| driver.is_at(&place));
    let available = if is_served { driver.pool.available()?.cast_signed() } else { 0 };
    Ok(GetCapacityResponse {
        available_capacity: available,
        maximum_volume_size: Some(available),
        minimum_volume_size: format.map(|it| it.smallest().cast_signed()),
    })
}

#[tonic::async_trait]
impl Controller for Service {
    async fn controller_get_capabilities(
        &self,
        _: Request<ControllerGetCapabilitiesRequest>,
    ) -> Answer<ControllerGetCapabilitiesResponse> {
        use rpc::Type::*;
        let able = |to: rpc::Type| ControllerServiceCapability { r#type: Some(Type::Rpc(Rpc { r#type: to.into() })) };
        let all = [
            CreateDeleteVolume,
            ListVolumes,
            GetCapacity,
            CreateDeleteSnapshot,
            ListSnapshots,
            CloneVolume,
            ExpandVolume,
            SingleNodeMultiWriter,
        ];
        Ok(ControllerGetCapabilitiesResponse { capabilities: all.map(able).into() }.into())
    }

    async fn get_capacity(&self, request: Request<GetCapacityRequest>) -> Answer<GetCapacityResponse> {
        self.answer(request, capacity).await
    }

    async fn create_volume(&self, request: Request<CreateVolumeRequest>) -> Answer<CreateVolumeResponse> {
        self.answer(request, create).await
    }

    async fn validate_volume_capabilities(
        &self,
        request: Request<ValidateVolumeCapabilitiesRequest>,
    ) -> Answer<ValidateVolumeCapabilitiesResponse> {
        self.answer(request, validate).await
    }

    async fn list_volumes(&self, request: Request<ListVolumesRequest>) -> Answer<ListVolumesResponse> {
        self.answer(request, |driver, call| {
            let all = driver.pool.list(Shelf::Volumes)?;
            let (found, next_token) = page(all, |it| &it.handle, &call.starting_token, call.max_entries)?;
            let entries = found.into_iter().map(|it| list_volumes_response::Entry { volume: volume(driver, it) });
            Ok(ListVolumesResponse { entries: entries.collect(), next_token })
        })
        .await
    }

    async fn controller_expand_volume(
        &self,
        request: Request<ControllerExpandVolumeRequest>,
    ) -> Answer<ControllerExpandVolumeResponse> {
        self.answer(request, |driver, call| {
            if call.capacity_range.is_none() {
                return fail(Code::InvalidArgument, "capacity_range is missing");
            }
            let handle = Shelf::Volumes.handle("volume_id", &call.volume_id)?;
            let size = driver.expand(&handle, Range::of(call.capacity_range)?)?;
            Ok(ControllerExpandVolumeResponse { capacity_bytes: size.cast_signed(), node_expansion_required: true })
        })
        .await
    }

    async fn controller_publish_volume(
        &self,
        _: Request<ControllerPublishVolumeRequest>,
    ) -> Answer<ControllerPublishVolumeResponse> {
        Err(tonic::Status::unimplemented("a local volume is not attached"))
    }

    async fn controller_unpublish_volume(
        &self,
        _: Request<ControllerUnpublishVolumeRequest>,
    ) -> Answer<ControllerUnpublishVolumeResponse> {
        Err(tonic::Status::unimplemented("a local volume is not attached"))
    }

    async fn delete_volume(&self, request: Request<DeleteVolumeRequest>) -> Answer<DeleteVolumeResponse> {
        self.answer(request, |driver, call| {
            Handle::parse(required("volume_id", &call.volume_id)?).map_or(Ok(()), |it| driver.delete(&it))?;
            Ok(DeleteVolumeResponse {})
        })
        .await
    }

    async fn create_snapshot(&self, request: Request<CreateSnapshotRequest>) -> Answer<CreateSnapshotResponse> {
        self.answer(request, |driver, call| {
            let handle = Handle::of_name(required("name", &call.name)?);
            let source = Shelf::Volumes.handle("source_volume_id", &call.source_volume_id)?;
            check_keys(&call.parameters, &[])?;
            Ok(CreateSnapshotResponse { snapshot: snapshot(&driver.snapshot(&handle, &source)?) })
        })
        .await
    }

    async fn list_snapshots(&self, request: Request<ListSnapshotsRequest>) -> Answer<ListSnapshotsResponse> {
        self.answer(request, |driver, call| {
            let fits = |filter: &str, value: &str| filter.is_empty() || filter == value;
            let mut all = driver.pool.list(Shelf::Snapshots)?;
            all.retain(|it| fits(&call.snapshot_id, it.handle.as_str()) && fits(&call.source_volume_id, source_of(it)));
            let (found, next_token) = page(all, |it| &it.handle, &call.starting_token, call.max_entries)?;
            let entries = found.iter().map(|it| list_snapshots_response::Entry { snapshot: snapshot(it) });
            Ok(ListSnapshotsResponse { entries: entries.collect(), next_token })
        })
        .await
    }

    async fn delete_snapshot(&self, request: Request<DeleteSnapshotRequest>) -> Answer<DeleteSnapshotResponse> {
        self.answer(request, |driver, call| {
            Handle::parse(required("snapshot_id", &call.snapshot_id)?)
                .map_or(Ok(()), |it| driver.delete_snapshot(&it))?;
            Ok(DeleteSnapshotResponse {})
        })
        .await
    }
}
