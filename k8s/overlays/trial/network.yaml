apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: trial-servers
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/component: trial-server}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {}}]
      ports: [{port: client}]
