apiVersion: v1
kind: Namespace
metadata:
  name: piton-system
  labels:
    pod-security.kubernetes.io/enforce: restricted
