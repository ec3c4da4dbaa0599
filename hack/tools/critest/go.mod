// Upstream's validation suite for CRI runtimes. hack/conformance builds it.
module holdfast/hack/tools/critest

go 1.26.6

require sigs.k8s.io/cri-tools v1.37.0
