apiVersion: kubeadm.k8s.io/v1beta3
kind: JoinConfiguration
discovery:
  timeout: 77s
  bootstrapToken:
    apiServerEndpoint: api.example.com:6443
    token: abcdef.0123456789abcdef
    caCertHashes:
      - sha256:ffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff
nodeRegistration:
  name: node-1
  taints:
    - {key: team, value: "no", effect: NoSchedule}
  kubeletExtraArgs:
    node-labels: zone=a,pool=general
    max-pods: "0755"
    cgroups-per-qos: "no"
    provider-id: "1.10"
