# Has every workload of a kustomization stay on its node through any outage. See docs/tasks/tolerations.md.
#
# A merge patch would replace a workload's own tolerations, and a JSON patch fails where it has none.
# A replacement sets these two and leaves the rest.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - values.yaml
replacements:
  - source: {kind: Tolerations, name: unbounded, fieldPath: tolerations.0}
    targets:
      - select: {kind: Pod}
        fieldPaths: ["spec.tolerations.[key=node.kubernetes.io/unreachable]"]
        options: {create: true}
      - select: {kind: Deployment}
        fieldPaths: ["spec.template.spec.tolerations.[key=node.kubernetes.io/unreachable]"]
        options: {create: true}
      - select: {kind: StatefulSet}
        fieldPaths: ["spec.template.spec.tolerations.[key=node.kubernetes.io/unreachable]"]
        options: {create: true}
      - select: {kind: ReplicaSet}
        fieldPaths: ["spec.template.spec.tolerations.[key=node.kubernetes.io/unreachable]"]
        options: {create: true}
      - select: {kind: Job}
        fieldPaths: ["spec.template.spec.tolerations.[key=node.kubernetes.io/unreachable]"]
        options: {create: true}
      - select: {kind: CronJob}
        fieldPaths: ["spec.jobTemplate.spec.template.spec.tolerations.[key=node.kubernetes.io/unreachable]"]
        options: {create: true}
  - source: {kind: Tolerations, name: unbounded, fieldPath: tolerations.1}
    targets:
      - select: {kind: Pod}
        fieldPaths: ["spec.tolerations.[key=node.kubernetes.io/not-ready]"]
        options: {create: true}
      - select: {kind: Deployment}
        fieldPaths: ["spec.template.spec.tolerations.[key=node.kubernetes.io/not-ready]"]
        options: {create: true}
      - select: {kind: StatefulSet}
        fieldPaths: ["spec.template.spec.tolerations.[key=node.kubernetes.io/not-ready]"]
        options: {create: true}
      - select: {kind: ReplicaSet}
        fieldPaths: ["spec.template.spec.tolerations.[key=node.kubernetes.io/not-ready]"]
        options: {create: true}
      - select: {kind: Job}
        fieldPaths: ["spec.template.spec.tolerations.[key=node.kubernetes.io/not-ready]"]
        options: {create: true}
      - select: {kind: CronJob}
        fieldPaths: ["spec.jobTemplate.spec.template.spec.tolerations.[key=node.kubernetes.io/not-ready]"]
        options: {create: true}
