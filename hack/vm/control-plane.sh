# shellcheck shell=bash
# A control plane on this side of the guests' network, where it is not emulated. It has few controllers.
# shellcheck disable=SC2154 # guests.sh sets the folder

plane=$work/plane-${0##*/}
programs=$HOLDFAST_TOOLS/kubernetes/bin
authority=$plane/apiserver.crt
server_flags=()
controller_flags=(--controllers "persistentvolume-binder,attachdetach,pvc-protection,pv-protection")

kubectl() { "$programs/kubectl" --kubeconfig "$plane/admin.conf" --cache-dir "$plane/cache" "$@"; }

token_of() { grep -F ",$1," "$plane/tokens.csv" | cut -d, -f1; }

# credentials NAME prints a kubeconfig for a user of tokens.csv.
credentials() {
    cat <<YAML
apiVersion: v1
kind: Config
clusters:
  - name: own
    cluster: {server: "https://10.203.0.254:6443", certificate-authority-data: $(base64 -w0 "$authority")}
users: [{name: own, user: {token: "$(token_of "$1")"}}]
contexts: [{name: own, context: {cluster: own, user: own}}]
current-context: own
YAML
}

start_control_plane() {
    mkdir -p "$plane"
    printf '%s,%s,%s,%s\n' "$(openssl rand -hex 16)" admin 1 system:masters \
        "$(openssl rand -hex 16)" system:node:guest-1 2 system:nodes >"$plane/tokens.csv"
    openssl ecparam -name prime256v1 -genkey -noout -out "$plane/tokens.key"
    "$HOLDFAST_TOOLS/etcd/usr/bin/etcd" --data-dir "$plane/etcd" --unsafe-no-fsync &>"$plane/etcd.log" &
    "$programs/kube-apiserver" --etcd-servers http://127.0.0.1:2379 --advertise-address 10.203.0.254 \
        --cert-dir "$plane" --token-auth-file "$plane/tokens.csv" --authorization-mode Node,RBAC \
        --enable-admission-plugins NodeRestriction --disable-admission-plugins ServiceAccount \
        --service-cluster-ip-range 10.205.0.0/24 --service-account-issuer https://kubernetes.default.svc \
        --service-account-key-file "$plane/tokens.key" --service-account-signing-key-file "$plane/tokens.key" \
        "${server_flags[@]}" &>"$plane/apiserver.log" &
    await test -s "$plane/apiserver.key"
    credentials admin >"$plane/admin.conf"
    await kubectl get --raw /readyz
    "$programs/kube-controller-manager" --kubeconfig "$plane/admin.conf" --leader-elect=false --secure-port 0 \
        "${controller_flags[@]}" &>"$plane/controllers.log" &
}

# start_joinable_control_plane [CONTROLLER...]: kubeadm makes its certificates, its roles for tokens, and the nodes'
# configuration.
start_joinable_control_plane() {
    local init=("$programs/kubeadm" init phase) phase
    mkdir "$plane"
    cat >"$plane/kubeadm.yaml" <<YAML
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: 10.203.0.254}
nodeRegistration: {name: plane, criSocket: "unix://$plane/none.sock"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: $("$programs/kubeadm" version --output short)
certificatesDir: "$plane"
encryptionAlgorithm: ECDSA-P256
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
runtimeRequestTimeout: 15m
readOnlyPort: 10255
authentication: {x509: {clientCAFile: /etc/kubernetes/pki/ca.crt}}
YAML
    for phase in ca apiserver; do "${init[@]}" certs $phase --config "$plane/kubeadm.yaml" &>>"$plane/kubeadm.log"; done
    authority=$plane/ca.crt
    server_flags=(--client-ca-file "$authority" --enable-bootstrap-token-auth)
    controller_flags=(--controllers "$(printf '%s,' "$@" | sed 's/^,//')bootstrapsigner,csrapproving,csrsigning,nodeipam"
        --node-monitor-grace-period 1h --allocate-node-cidrs
        --cluster-cidr 10.204.0.0/16 --cluster-signing-cert-file "$authority" --cluster-signing-key-file "$plane/ca.key")
    start_control_plane
    local given=(--config "$plane/kubeadm.yaml" --kubeconfig "$plane/admin.conf")
    "${init[@]}" upload-config all "${given[@]}" &>>"$plane/kubeadm.log"
    "${init[@]}" bootstrap-token "${given[@]}" &>>"$plane/kubeadm.log"
}

apply() { kubectl apply --server-side --validate=false --filename - >/dev/null; }

# is OBJECT PATH TEXT
is() { same "$1's $2" "$(kubectl get "$1" --output "jsonpath={$2}")" "$3"; }

# has_event NAME TEXT
has_event() { kubectl get events --field-selector "involvedObject.name=$1" | grep "$2"; }

# uplink on|off: whether the guests reach the API server.
uplink() {
    iptables "$([ "$1" = on ] && echo --delete || echo --insert)" INPUT -i guests -p tcp --dport 6443 -j DROP
}
