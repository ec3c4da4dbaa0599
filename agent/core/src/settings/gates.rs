//! The feature gates of Kubernetes 1.34. holdfast behaves as with each at its default.

/// Gates that are read, or that only unlock a field which holdfast honours, with the gate or without.
pub(super) const HONOURED: &[&str] =
    &["CustomCPUCFSQuotaPeriod", "ImageVolume", "KubeletCrashLoopBackOffMax", "KubeletFineGrainedAuthz"];

/// A gate's default, if there is such a gate.
pub(super) fn default(gate: &str) -> Option<bool> {
    let among = |names: &str| names.split(' ').any(|name| name == gate);
    if among(ON) { Some(true) } else { among(OFF).then_some(false) }
}

const ON: &str = "\
    APIResponseCompression APIServerIdentity APIServerTracing AggregatedDiscoveryRemoveBetaType \
    AllowParsingUserUIDFromCertAuth AllowServiceLBStatusOnNonLB AnonymousAuthConfigurableEndpoints \
    AnyVolumeDataSource AuthorizeNodeWithSelectors AuthorizeWithSelectors BtreeWatchCache \
    CPUManagerPolicyBetaOptions CPUManagerPolicyOptions CRDValidationRatcheting CSIMigrationPortworx \
    ConsistentListFromCache ContainerCheckpoint ContextualLogging CronJobsScheduledAnnotation \
    CustomResourceFieldSelectors DRAAdminAccess DRAPrioritizedList DRAResourceClaimDeviceStatus \
    DRASchedulerFilterTimeout DeclarativeValidation DetectCacheInconsistency DisableAllocatorDualWrite \
    DisableCPUQuotaWithExclusiveCPUs DisableNodeKubeProxyVersion DynamicResourceAllocation ExecProbeTimeout \
    ExternalServiceAccountTokenSigner GracefulNodeShutdown GracefulNodeShutdownBasedOnPodPriority \
    HonorPVReclaimPolicy ImageMaximumGCAge InOrderInformers InPlacePodVerticalScaling JobBackoffLimitPerIndex \
    JobManagedBy JobPodReplacementPolicy JobSuccessPolicy KubeletCgroupDriverFromCRI KubeletFineGrainedAuthz \
    KubeletPSI KubeletPodResourcesDynamicResources KubeletPodResourcesGet KubeletPodResourcesListUseActivePods \
    KubeletSeparateDiskGC KubeletServiceAccountTokenForCredentialProviders KubeletTracing ListFromCacheSnapshot \
    LoadBalancerIPMode LogarithmicScaleDown LoggingBetaOptions MatchLabelKeysInPodAffinity \
    MatchLabelKeysInPodTopologySpread MatchLabelKeysInPodTopologySpreadSelectorMerge MemoryManager \
    MultiCIDRServiceAllocator NFTablesProxyMode NodeInclusionPolicyInPodTopologySpread NodeSwap OpenAPIEnums \
    OrderedNamespaceDeletion PodDeletionCost PodIndexLabel PodLevelResources PodLifecycleSleepAction \
    PodLifecycleSleepActionAllowZero PodObservedGenerationTracking PodReadyToStartContainersCondition \
    PodSchedulingReadiness PortForwardWebsockets PreferSameTrafficDistribution PreventStaticPodAPIReferences \
    ProbeHostPodSecurityStandards ProcMountType RecoverVolumeExpansionFailure RecursiveReadOnlyMounts \
    RelaxedDNSSearchValidation RelaxedEnvironmentVariableValidation ReloadKubeletServerCertificateFile \
    RemoteRequestHeaderUID ResilientWatchCacheInitialization RetryGenerateName RotateKubeletServerCertificate \
    SELinuxChangePolicy SELinuxMountReadWriteOncePod SchedulerAsyncPreemption SchedulerPopFromBackoffQ \
    SchedulerQueueingHints SeparateTaintEvictionController ServiceAccountNodeAudienceRestriction \
    ServiceAccountTokenJTI ServiceAccountTokenNodeBinding ServiceAccountTokenNodeBindingValidation \
    ServiceAccountTokenPodNodeInfo ServiceTrafficDistribution SidecarContainers SizeBasedListCostEstimate \
    SizeMemoryBackedVolumes StatefulSetAutoDeletePVC StatefulSetSemanticRevisionComparison StorageNamespaceIndex \
    StorageVersionHash StreamingCollectionEncodingToJSON StreamingCollectionEncodingToProtobuf \
    StrictCostEnforcementForVAP StrictCostEnforcementForWebhooks StructuredAuthenticationConfiguration \
    StructuredAuthenticationConfigurationEgressSelector StructuredAuthorizationConfiguration \
    SupplementalGroupsPolicy SystemdWatchdog TokenRequestServiceAccountUIDValidation TopologyAwareHints \
    TopologyManagerPolicyBetaOptions TopologyManagerPolicyOptions TranslateStreamCloseWebsocketRequests \
    UnauthenticatedHTTP2DOSMitigation UserNamespacesSupport VolumeAttributesClass \
    WatchFromStorageWithoutResourceVersion WatchList WinDSR WinOverlay WindowsGracefulNodeShutdown";

const OFF: &str = "\
    APIServingWithRoutine AllAlpha AllBeta AllowDNSOnlyNodeCSR AllowInsecureKubeletCertificateSigningRequests \
    AllowOverwriteTerminationGracePeriodSeconds AllowUnsafeMalformedObjectDeletion CBORServingAndStorage \
    CPUManagerPolicyAlphaOptions CSIVolumeHealth ClearingNominatedNodeNameAfterBinding ClientsAllowCBOR \
    ClientsPreferCBOR CloudControllerManagerWebhook ClusterTrustBundle ClusterTrustBundleProjection ComponentFlagz \
    ComponentStatusz ConcurrentWatchObjectDecode ContainerRestartRules ContainerStopSignals \
    CoordinatedLeaderElection CrossNamespaceVolumeDataSource CustomCPUCFSQuotaPeriod DRAConsumableCapacity \
    DRADeviceBindingConditions DRADeviceTaints DRAExtendedResource DRAPartitionableDevices \
    DeclarativeValidationTakeover DeploymentReplicaSetTerminatingReplicas EnvFiles EventedPLEG GitRepoVolumeDriver \
    HPAConfigurableTolerance HPAScaleToZero HostnameOverride ImageVolume InPlacePodVerticalScalingAllocatedStatus \
    InPlacePodVerticalScalingExclusiveCPUs InPlacePodVerticalScalingExclusiveMemory InTreePluginPortworxUnregister \
    InformerResourceVersion KMSv1 KubeletCrashLoopBackOffMax KubeletEnsureSecretPulledImages KubeletInUserNamespace \
    KubeletRegistrationGetOnExistsOnly LocalStorageCapacityIsolationFSQuotaMonitoring LoggingAlphaOptions \
    MaxUnavailableStatefulSet MemoryQoS MutableCSINodeAllocatableCount MutatingAdmissionPolicy NodeLogQuery \
    NominatedNodeNameForExpectation PodAndContainerStatsFromCRI PodCertificateRequest PodLogsQuerySplitStreams \
    PodTopologyLabelsAdmission QOSReserved ReduceDefaultCrashLoopBackOffDecay RelaxedServiceNameValidation \
    ResourceHealthStatus RuntimeClassInImageCriApi SELinuxMount SchedulerAsyncAPICalls SeparateCacheWatchRPC \
    StorageCapacityScoring StorageVersionAPI StorageVersionMigrator StrictIPCIDRValidation \
    TopologyManagerPolicyAlphaOptions UnknownVersionInteroperabilityProxy UserNamespacesPodSecurityStandards \
    WatchCacheInitializationPostStartHook WatchListClient WindowsCPUAndMemoryAffinity WindowsHostNetwork";
