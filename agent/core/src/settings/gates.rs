//! The feature gates of Kubernetes 1.34 to 1.37, each as holdfast behaves. That is 1.37's default, but off for a feature
//! of the node that is not built, and on for one that is.

/// Gates that are read, or that only unlock a field which holdfast honours, with the gate or without.
pub(super) const HONOURED: &[&str] = &[
    "CustomCPUCFSQuotaPeriod",
    "ImageVolume",
    "KubeletCrashLoopBackOffMax",
    "KubeletEnsureSecretPulledImages",
    "KubeletFineGrainedAuthz",
    "MemoryQoS",
    "PodsAPI",
];

/// A gate's default, if there is such a gate.
pub(super) fn default(gate: &str) -> Option<bool> {
    let among = |names: &str| names.split(' ').any(|name| name == gate);
    if among(ON) { Some(true) } else { among(OFF).then_some(false) }
}

const ON: &str = "\
    APIResponseCompression APIServerIdentity APIServerTracing AggregatedDiscoveryRemoveBetaType \
    AllowParsingUserUIDFromCertAuth AllowServiceExternalIPs AllowServiceLBStatusOnNonLB \
    AllowUnsafeMalformedObjectDeletion AnonymousAuthConfigurableEndpoints AnyVolumeDataSource \
    AtomicWriteVolumeUserFields AuthorizeNodeWithSelectors AuthorizePodWebsocketUpgradeCreatePermission \
    AuthorizeWithSelectors BtreeWatchCache CPUManagerPolicyBetaOptions CPUManagerPolicyOptions \
    CRDObservedGenerationTracking CRDValidationRatcheting CSIMigrationPortworx CSIServiceAccountTokenSecrets \
    ClearingNominatedNodeNameAfterBinding ClusterTrustBundle ClusterTrustBundleProjection ComponentFlagz \
    ComponentStatusz ConcurrentWatchObjectDecode ConsistentListFromCache ConstrainedImpersonation ContainerCheckpoint \
    ContainerRestartRules ContainerStopSignals ContextualLogging CronJobsScheduledAnnotation CustomCPUCFSQuotaPeriod \
    CustomResourceFieldSelectors DRAAdminAccess DRAConsumableCapacity DRADeviceBindingConditions DRADeviceTaintRules \
    DRADeviceTaints DRAExtendedResource DRAFractionalCapacityRange DRAPartitionableDevices DRAPrioritizedList \
    DRAResourceClaimDeviceStatus DRAResourceClaimGranularStatusAuthorization DRASchedulerFilterTimeout \
    DeclarativeValidation DeclarativeValidationBeta DeploymentReplicaSetTerminatingReplicas DetectCacheInconsistency \
    DisableAllocatorDualWrite DisableCPUQuotaWithExclusiveCPUs DisableNodeKubeProxyVersion DynamicResourceAllocation \
    EmptyDirVolumeMode EnvFiles EtcdRangeStream ExcludeAdmissionWebhookVirtualResources ExecProbeTimeout \
    ExtendWebSocketsToKubelet ExternalServiceAccountTokenSigner GRPCContainerProbeTLS GracefulNodeShutdown \
    GracefulNodeShutdownBasedOnPodPriority H2CContainerProbe HPAConfigurableTolerance HPAGeneration \
    HPAOptimizedSelectorStore HPAScaleToZero HonorPVReclaimPolicy HostnameOverride HugepageAwareEviction \
    ImageMaximumGCAge ImageVolume InOrderInformers InPlacePodLevelResourcesVerticalScaling InPlacePodVerticalScaling \
    InPlacePodVerticalScalingInitContainers JobBackoffLimitPerIndex JobManagedBy JobPodReplacementPolicy \
    JobSuccessPolicy KubeProxyIPVS KubeletCgroupDriverFromCRI KubeletCrashLoopBackOffMax \
    KubeletEnsureSecretPulledImages KubeletFineGrainedAuthz KubeletInUserNamespace KubeletPSI \
    KubeletPodResourcesDynamicResources KubeletPodResourcesGet KubeletPodResourcesListUseActivePods \
    KubeletSeparateDiskGC KubeletServiceAccountTokenForCredentialProviders KubeletTracing ListFromCacheSnapshot \
    LoadBalancerIPMode LogarithmicScaleDown LoggingBetaOptions ManifestBasedAdmissionControlConfig \
    MatchLabelKeysInPodAffinity MatchLabelKeysInPodTopologySpread MatchLabelKeysInPodTopologySpreadSelectorMerge \
    MaxUnavailableStatefulSet MemoryManager MemoryQoS MultiCIDRServiceAllocator MutableCSINodeAllocatableCount \
    MutablePodResourcesForSuspendedJobs MutableSchedulingDirectivesForSuspendedJobs MutatingAdmissionPolicy \
    NFTablesNetlink NFTablesProxyMode NativeHistograms NodeControllerLeaseCircuitBreaker NodeDeclaredFeatures \
    NodeInclusionPolicyInPodTopologySpread NodeSwap NominatedNodeNameForExpectation OpenAPIEnums OpportunisticBatching \
    OrderedNamespaceDeletion PLEGOnDemandRelist PersistentVolumeClaimUnusedSinceTime PodCertificateRequest \
    PodDeletionCost PodIndexLabel PodLevelResources PodLevelResourcesFixDefaulting PodLevelResourcesFixKubeletQOSClass \
    PodLifecycleSleepAction PodLifecycleSleepActionAllowZero PodObservedGenerationTracking \
    PodReadyToStartContainersCondition PodSchedulingReadiness PodTopologyLabelsAdmission PodsAPI PortForwardWebsockets \
    PreferSameTrafficDistribution PreventStaticPodAPIReferences ProbeHostPodSecurityStandards ProcMountType \
    RecoverVolumeExpansionFailure RecursiveReadOnlyMounts RelaxedDNSSearchValidation \
    RelaxedEnvironmentVariableValidation RelaxedServiceNameValidation ReloadKubeletClientCAFile \
    ReloadKubeletServerCertificateFile RemoteRequestHeaderUID ResilientWatchCacheInitialization ResourceHealthStatus \
    ResourceHealthStatusMessage RestartAllContainersOnContainerExits RetryGenerateName RotateKubeletServerCertificate \
    SELinuxChangePolicy SELinuxMount SELinuxMountReadWriteOncePod SchedulerAsyncPreemption SchedulerPopFromBackoffQ \
    SchedulerQueueingHints SeparateTaintEvictionController ServiceAccountNodeAudienceRestriction \
    ServiceAccountTokenJTI ServiceAccountTokenNodeBinding ServiceAccountTokenNodeBindingValidation \
    ServiceAccountTokenPodNodeInfo ServiceCIDRStatusFieldWiping ServiceTrafficDistribution SidecarContainers \
    SizeBasedListCostEstimate SizeMemoryBackedVolumes StaleControllerConsistencyDaemonSet \
    StaleControllerConsistencyHPA StaleControllerConsistencyJob StaleControllerConsistencyReplicaSet \
    StaleControllerConsistencyStatefulSet StatefulSetAutoDeletePVC StatefulSetSemanticRevisionComparison \
    StorageCapacityScoring StorageNamespaceIndex StorageVersionHash StorageVersionMigrator \
    StreamingCollectionEncodingToJSON StreamingCollectionEncodingToProtobuf StrictCostEnforcementForVAP \
    StrictCostEnforcementForWebhooks StrictIPCIDRValidation StructuredAuthenticationConfiguration \
    StructuredAuthenticationConfigurationEgressSelector StructuredAuthenticationConfigurationJWKSMetrics \
    StructuredAuthorizationConfiguration SupplementalGroupsPolicy SystemdWatchdog \
    TokenRequestServiceAccountUIDValidation TopologyAwareHints TopologyManagerPolicyBetaOptions \
    TopologyManagerPolicyOptions TranslateStreamCloseWebsocketRequests UnauthenticatedHTTP2DOSMitigation \
    UnknownVersionInteroperabilityProxy UserNamespacesSupport VolumeAttributesClass VolumeLimitScaling \
    WatchCacheInitializationPostStartHook WatchFromStorageWithoutResourceVersion WatchList WatchListCompression \
    WebhookRoundTripLoadBalancing WinDSR WinOverlay WindowsGracefulNodeShutdown";

const OFF: &str = "\
    APIServerWebhookAuthenticationToken APIServingWithRoutine AllAlpha AllBeta AllowDNSOnlyNodeCSR \
    AllowInsecureKubeletCertificateSigningRequests AllowOverwriteTerminationGracePeriodSeconds CBORServingAndStorage \
    CPUManagerPolicyAlphaOptions CRIListStreaming CSIVolumeHealth ChangeContainerStatusOnKubeletRestart \
    ClientsAllowCBOR ClientsPreferCBOR CloudControllerManagerWatchBasedRoutesReconciliation \
    CloudControllerManagerWebhook CompositePodGroup ConsistentListFromCacheSkipTimeoutFallback \
    ControllerManagerReleaseLeaderElectionLockOnExit CoordinatedLeaderElection CrossNamespaceVolumeDataSource \
    DRADerivedAttributes DRADeviceCompatibilityGroups DRAListTypeAttributes DRANodeAllocatableResources \
    DRAOptionalNodeOperations DRAPartitionableDevicesType DRAResourcePoolStatus DRAWorkloadResourceClaims \
    DeclarativeValidationTakeover DefaultPodSysctls EventedPLEG EvictionRequestAPI GenericWorkload GitRepoVolumeDriver \
    ImageVolumeWithDigest InPlacePodVerticalScalingAllocatedStatus InPlacePodVerticalScalingExclusiveCPUs \
    InPlacePodVerticalScalingExclusiveMemory InPlacePodVerticalScalingMemoryBackedVolumes \
    InPlacePodVerticalScalingSchedulerPreemption InTreePluginPortworxUnregister InformerResourceVersion \
    InterPodAffinityHostnameFastPath KMSv1 KubeProxyNFTablesLocalhostNodePorts KubeletAllocatedPodsEndpoint \
    KubeletRegistrationGetOnExistsOnly LocalStorageCapacityIsolationFSQuotaMonitoring LoggingAlphaOptions \
    MutablePVNodeAffinity NodeLifecycleConditions NodeLogQuery PodAndContainerStatsFromCRI PodGroupPreemptionPolicy \
    PodLevelResourceManagers PodLogsQuerySplitStreams QOSReserved ReduceDefaultCrashLoopBackOffDecay \
    RuntimeClassInImageCriApi SchedulerAsyncAPICalls SchedulerPreQueueingHints SeparateCacheWatchRPC \
    ShardedListAndWatch StatefulSetRecreateStrategy StorageVersionAPI TaintTolerationComparisonOperators \
    TopologyAwareWorkloadScheduling TopologyManagerPolicyAlphaOptions UserNamespacesHostNetworkSupport \
    UserNamespacesPodSecurityStandards VolumeBindMountOptions WatchListClient WindowsCPUAndMemoryAffinity \
    WindowsHostNetwork WorkloadWithJob";
