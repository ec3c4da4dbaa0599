// The CNI project's own runtime, with which the tests of plugins/cni drive the bundled plugins.
module holdfast/hack/tools/cnitool

go 1.24

require github.com/containernetworking/cni v1.3.0 // indirect

tool github.com/containernetworking/cni/cnitool
