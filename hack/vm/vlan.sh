# shellcheck shell=bash
# The bundled bridge's VLANs beside those of the reference, which must be in /opt/reference. Part of `inside`.
# Each turn has a network namespace, vlan-host, as its host.

# plug VERB POD FIELDS: pod N is 10.205.0.N, and all are in one subnet, so that only VLANs part them.
plug() {
    CNI_COMMAND=$1 CNI_CONTAINERID=pod$2 CNI_NETNS=/run/netns/vlan-$2 CNI_IFNAME=eth0 CNI_PATH=$plugins \
        ip netns exec vlan-host "$plugins/bridge" <<JSON
{"cniVersion": "1.0.0", "name": "vlans", "type": "bridge", "bridge": "br0", $3,
 "ipam": {"type": "static", "addresses": [{"address": "10.205.0.$2/24", "gateway": "10.205.0.254"}]}}
JSON
}

# A refusal is an answer. Across VLANs, not even ARP is answered.
answers() {
    local said
    said=$(ip netns exec "vlan-$1" bash -c ": </dev/tcp/10.205.0.$2/9" 2>&1) || true
    case $said in
    *refused*) echo yes ;;
    *"No route to host"*) echo no ;;
    *) echo "$said" ;;
    esac
}

# Each port's VLANs, in the order in which the ports were made. P marks the PVID, and E one that leaves untagged.
port_vlans() {
    bridge -n vlan-host -compressvlans -json vlan show |
        jq -r '.[] | select(.ifname != "br0") | .vlans
            | map(([.vlan, .vlanEnd // empty] | join("-")) + (.flags // [] | map(.[:1]) | add)) | join(",")' | xargs
}

# vlan_turn FOLDER prints what must not depend on whose plugins those are.
vlan_turn() {
    # A command substitution turns this off.
    set -e
    local plugins=$1 pod results=() trunk='"vlanTrunk": [{"id": 9}, {"minID": 20, "maxID": 22}]'
    local fields=([1]='"vlan": 5, "isGateway": true' '"vlan": 5, "isGateway": true' '"vlan": 6' "$trunk"
        "\"vlan\": 6, $trunk" '"vlan": 7, "preserveDefaultVlan": true')
    printf 'netns add vlan-%s\n' host "${!fields[@]}" | ip -batch -
    for pod in "${!fields[@]}"; do
        # A pod tells itself through this that a neighbour is silent.
        ip -n "vlan-$pod" link set lo up
        results[pod]=$(plug ADD "$pod" "${fields[pod]}") || fail "$plugins: ${results[pod]}"
    done
    printf '%s\n' "${results[@]}" | jq -c '[.ips, [.interfaces[].name | sub("^veth.*"; "veth")]]'
    ip -n vlan-host -4 -json address | jq -c '[.[] | select(.addr_info[0]) | [.ifname, .mtu, .addr_info[].local]]'
    same "the ports' VLANs under $plugins" "$(port_vlans)" "5PE 5PE 5PE 6PE 1PE,9,20-22 6PE,9,20-22 1E,7PE"
    same "the answers within a VLAN" "$(answers 1 2) $(answers 2 254) $(answers host 1) $(answers 3 5)" \
        "yes yes yes yes"
    same "the answers across VLANs" "$(answers 1 3) $(answers 3 254) $(answers 4 5) $(answers 6 2)" "no no no no"

    # From here on the bundled plugin is at work, as after a takeover.
    plugins=/run/bundled
    for pod in 1 5; do
        plug CHECK $pod "${fields[pod]}, \"prevResult\": ${results[pod]}" || fail "CHECK of pod $pod"
    done
    bridge -n vlan-host vlan del vid 21 dev "$(jq -r '.interfaces[1].name' <<<"${results[5]}")"
    [[ $(plug CHECK 5 "${fields[5]}, \"prevResult\": ${results[5]}") = *"not in the pod's VLANs"* ]] ||
        fail "CHECK misses a lost VLAN"
    for pod in "${!fields[@]}"; do plug DEL "$pod" "${fields[pod]}" || fail "DEL of pod $pod"; done
    same "what DEL leaves, which is the gateway's port" "$(port_vlans)" 5PE
    plug ADD 1 "${fields[1]}" >/dev/null || fail "ADD behind the gateway that is there"
    same "the gateway's answer" "$(answers 1 254)" yes
    printf 'netns delete vlan-%s\n' host "${!fields[@]}" | ip -batch -
}

vlans() {
    local ours reference
    mkdir -p /run/bundled
    ln -sf /usr/local/bin/holdfast-cni /run/bundled/bridge
    ln -sf /usr/local/bin/holdfast-cni /run/bundled/static
    reference=$(vlan_turn /opt/reference)
    ours=$(vlan_turn /run/bundled)
    same "what the bundled bridge made" "$ours" "$reference"
    passed "the bundled bridge gives ports and gateways the reference's VLANs, and no pod is answered across one"
}
