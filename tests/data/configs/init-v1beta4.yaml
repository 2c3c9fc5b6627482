apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens:
  - token: abcdef.0123456789abcdef
    description: "tab\t, quote \", 1_000, ü: #"
nodeRegistration:
  taints: []
timeouts:
  controlPlaneComponentHealthCheck: 88s
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
encryptionAlgorithm: RSA-2048
apiServer:
  certSANs: [a.example, 10.0.0.1]
  extraArgs:
    - {name: oidc-username-prefix, value: "-"}
    - {name: oidc-groups-prefix, value: "y"}
    - {name: oidc-client-id, value: "1e3"}
    - {name: audit-log-path, value: "~"}
    - {name: api-audiences, value: "a b, c"}
  extraVolumes: &volumes
    - {name: logs, hostPath: /var/log/k, mountPath: /logs, readOnly: no}
scheduler:
  extraVolumes: *volumes
