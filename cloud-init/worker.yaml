#cloud-config
# A worker, on an image that has kubeadm and kubeadm-agent. Put in your own endpoint, token and CA hash.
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
      nodeRegistration:
        kubeletExtraArgs:
          - {name: node-labels, value: pool=general}
          - {name: max-pods, value: "110"}
        taints:
          - {key: team, value: data, effect: PreferNoSchedule}
  - path: /etc/kubeadm-agent/conf.d/50-gpu.yaml
    content: |
      apiVersion: kubeadm-agent/v1
      kind: AgentConfig
      extraArgs:
        kubelet:
          - {name: node-labels, value: tier=gpu}                    # pool=general stays
          - {name: register-with-taints, value: "gpu=yes:NoSchedule"}  # so does the team's taint
          - {name: max-pods, value: 50}                             # replaces 110
runcmd:
  - kubeadm-agent install && kubeadm-agent join --config /run/kubeadm/kubeadm-join-config.yaml
