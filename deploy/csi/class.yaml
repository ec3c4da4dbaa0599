# The bundled driver, and a class of its volumes. See docs/tasks/bundled-driver.md.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: csi.holdfast.local
spec:
  attachRequired: false
  fsGroupPolicy: File
  # This is how the driver learns that a volume is inline.
  podInfoOnMount: true
  volumeLifecycleModes: [Persistent, Ephemeral]
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: holdfast
provisioner: csi.holdfast.local
allowVolumeExpansion: true
reclaimPolicy: Delete
# A volume is made on the node that the scheduler chooses for its first pod.
volumeBindingMode: WaitForFirstConsumer
