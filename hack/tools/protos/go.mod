// The upstream contracts that the tests of proto/ compare against. Nothing is built from here.
module holdfast/hack/tools/protos

go 1.26.0

require (
	github.com/container-storage-interface/spec v1.9.0
	github.com/containerd/containerd/api v1.9.0
	github.com/gogo/protobuf v1.3.2
	k8s.io/api v0.37.3
	k8s.io/apimachinery v0.37.3
	k8s.io/cri-api v0.34.3
	k8s.io/kubelet v0.37.3
)
