# The least that `report.machine` needs. Apply it in the management cluster, in the Machines' namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: kubeadm-agent
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: kubeadm-agent
rules:
  # `list` is not needed if hosts are named after their Machines, or `report.machine.name` is set.
  - apiGroups: [cluster.x-k8s.io]
    resources: [machines]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: kubeadm-agent
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: kubeadm-agent
subjects:
  - kind: ServiceAccount
    name: kubeadm-agent
