# The parts of a Cluster API cluster that adopt kubeadm-agent, on an image that has the binary.
# The one pre-command is the whole change. The rest is optional.
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: example-workers
spec:
  template:
    spec:
      preKubeadmCommands:
        - kubeadm-agent install --shim
      # cloud-init carries on after a failed join. This ends the script with the join's result.
      postKubeadmCommands:
        - kubeadm-agent wait --timeout 1s || exit
      files:
        - path: /etc/kubeadm-agent/conf.d/50-workers.yaml
          content: |
            apiVersion: kubeadm-agent/v1
            kind: AgentConfig
            extraArgs:
              kubelet:
                - {name: node-labels, value: tier=gpu}
                - {name: register-with-taints, value: "gpu=yes:NoSchedule"}
                - {name: max-pods, value: 50}
      joinConfiguration:
        nodeRegistration:
          kubeletExtraArgs:
            - {name: node-labels, value: pool=general}
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlane
metadata:
  name: example-control-plane
spec:
  replicas: 3
  version: v1.34.3
  machineTemplate:
    spec:
      infrastructureRef:
        apiGroup: infrastructure.cluster.x-k8s.io
        kind: DockerMachineTemplate
        name: example-control-plane
  kubeadmConfigSpec:
    preKubeadmCommands:
      - kubeadm-agent install --shim
    postKubeadmCommands:
      - kubeadm-agent wait --timeout 1s || exit
    files:
      # Give up before the health check below deletes the machine, so that our etcd learner is removed first.
      - path: /etc/kubeadm-agent/conf.d/50-control-plane.yaml
        content: |
          apiVersion: kubeadm-agent/v1
          kind: AgentConfig
          retry:
            deadline: 12m
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineHealthCheck
metadata:
  name: example-bootstrapped
spec:
  clusterName: example
  selector:
    matchLabels:
      cluster.x-k8s.io/cluster-name: example
  checks:
    nodeStartupTimeoutSeconds: 900
    # Catches a Node that registered although its join never finished.
    unhealthyNodeConditions:
      - type: KubeadmAgentBootstrapped
        status: "False"
        timeoutSeconds: 900
