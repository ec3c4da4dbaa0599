# All that `holdfast setup` needs of a cluster: kubectl apply -k deploy. docs/reference/security.md says what
# that lets a stolen box do.
# The storage driver as pods, re-enrolment, the tolerations and the fleet's parts are opt-in. See docs/start/install.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - autonomy.yaml
  - csi/class.yaml
  - csi/volume-policy.yaml
  - dns-role.yaml
  - network-role.yaml
  - pod-addresses.yaml
  - policy-role.yaml
  - storage-role.yaml
  - monitoring
# The policy has a name of its own here, so that it outlasts a `kubectl delete -k deploy/csi`, as the role does.
patches:
  - target: {kind: ValidatingAdmissionPolicy, name: holdfast-csi-volumes}
    patch: |
      - {op: replace, path: /metadata/name, value: holdfast-storage}
  - target: {kind: ValidatingAdmissionPolicyBinding, name: holdfast-csi-volumes}
    patch: |
      - {op: replace, path: /metadata/name, value: holdfast-storage}
      - {op: replace, path: /spec/policyName, value: holdfast-storage}
