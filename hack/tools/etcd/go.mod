// The etcd that kubeadm 1.37 expects. hack/vm-test builds it. It has no `tool` line, so that hack/install does not.
module holdfast/hack/tools/etcd

go 1.26.0

require go.etcd.io/etcd/server/v3 v3.7.0
