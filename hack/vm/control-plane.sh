# shellcheck shell=bash
# A control plane on this side of the guests' network, where it is not emulated. It has only the controllers of volumes.
# shellcheck disable=SC2154 # guests.sh sets the folder

plane=$work/plane
programs=$HOLDFAST_TOOLS/k8s/bin

kubectl() { "$programs/kubectl" --kubeconfig "$plane/admin.conf" --cache-dir "$plane/cache" "$@"; }

# credentials NAME prints a kubeconfig for a user of tokens.csv.
credentials() {
    cat <<YAML
apiVersion: v1
kind: Config
clusters:
  - name: own
    cluster: {server: "https://10.203.0.254:6443", certificate-authority-data: $(base64 -w0 "$plane/apiserver.crt")}
users: [{name: own, user: {token: "$(grep -F ",$1," "$plane/tokens.csv" | cut -d, -f1)"}}]
contexts: [{name: own, context: {cluster: own, user: own}}]
current-context: own
YAML
}

start_control_plane() {
    mkdir "$plane"
    printf '%s,%s,%s,%s\n' "$(openssl rand -hex 16)" admin 1 system:masters \
        "$(openssl rand -hex 16)" system:node:guest-1 2 system:nodes >"$plane/tokens.csv"
    openssl ecparam -name prime256v1 -genkey -noout -out "$plane/tokens.key"
    "$HOLDFAST_TOOLS/etcd/usr/bin/etcd" --data-dir "$plane/etcd" --unsafe-no-fsync &>"$plane/etcd.log" &
    "$programs/kube-apiserver" --etcd-servers http://127.0.0.1:2379 --advertise-address 10.203.0.254 \
        --cert-dir "$plane" --token-auth-file "$plane/tokens.csv" --authorization-mode Node,RBAC \
        --enable-admission-plugins NodeRestriction --disable-admission-plugins ServiceAccount \
        --service-cluster-ip-range 10.205.0.0/24 --service-account-issuer https://kubernetes.default.svc \
        --service-account-key-file "$plane/tokens.key" --service-account-signing-key-file "$plane/tokens.key" \
        &>"$plane/apiserver.log" &
    await test -s "$plane/apiserver.key"
    credentials admin >"$plane/admin.conf"
    await kubectl get --raw /readyz
    "$programs/kube-controller-manager" --kubeconfig "$plane/admin.conf" --leader-elect=false --secure-port 0 \
        --controllers persistentvolume-binder,attachdetach,pvc-protection,pv-protection &>"$plane/controllers.log" &
}

# uplink on|off: whether the guests reach the API server.
uplink() {
    iptables "$([ "$1" = on ] && echo --delete || echo --insert)" INPUT -i guests -p tcp --dport 6443 -j DROP
}
