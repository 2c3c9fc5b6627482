#cloud-config
# A further control-plane node, on an image that has kubeadm and kubeadm-agent.
# Put in your own endpoint, token, CA hash and certificate key.
write_files:
  - path: /run/kubeadm/kubeadm-join-config.yaml
    permissions: "0600"
    content: |
      apiVersion: kubeadm.k8s.io/v1beta4
      kind: JoinConfiguration
      discovery:
        bootstrapToken:
          apiServerEndpoint: api.example.com:6443
          token: abcdef.0123456789abcdef
          caCertHashes: ["sha256:ffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffffff"]
      controlPlane:
        certificateKey: eeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeeee
  - path: /etc/kubeadm-agent/conf.d/50-control-plane.yaml
    content: |
      apiVersion: kubeadm-agent/v1
      kind: AgentConfig
      extraArgs:
        apiServer:
          - {name: enable-admission-plugins, value: PodNodeSelector}   # NodeRestriction stays
        etcd:
          - {name: listen-metrics-urls, value: "http://0.0.0.0:2381"}
runcmd:
  - kubeadm-agent install && kubeadm-agent join --config /run/kubeadm/kubeadm-join-config.yaml
