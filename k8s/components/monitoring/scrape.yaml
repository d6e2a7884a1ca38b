# The jobs are named synthflag/inference and synthflag/review.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: inference
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: inference}
  podMetricsEndpoints:
    # One target for each consumer of a pod.
    - relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_port_name], regex: monitor-.+}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: review
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: review}
  podMetricsEndpoints:
    - port: monitor-0
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: from-prometheus
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {synthflag/metrics: allowed}
      ports: [{port: 9464, endPort: 9479}]
