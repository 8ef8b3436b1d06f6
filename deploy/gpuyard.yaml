# Made by `make generate`; do not edit.
---
# Source: gpuyard/templates/priority-quota.yaml
apiVersion: v1
kind: ResourceQuota
metadata:
  name: gpuyard-priority
  namespace: "gpuyard"
spec:
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: ["system-node-critical"]}

---
# Source: gpuyard/templates/accounts.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuyard-agent
  namespace: "gpuyard"
---
# Source: gpuyard/templates/accounts.yaml
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuyard-controller
  namespace: "gpuyard"
---
# Source: gpuyard/templates/accounts.yaml
# The pods that the controller creates run as this account if they need no access to the API server.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuyard-monitor
  namespace: "gpuyard"
---
# Source: gpuyard/templates/metrics-access.yaml
# The ServiceMonitors scrape as this account. Its token travels in plain HTTP, so give it no other role.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuyard-metrics-reader
  namespace: "gpuyard"
automountServiceAccountToken: false
---
# Source: gpuyard/templates/metrics-access.yaml
# The proxy in front of DCGM Exporter checks its callers with this account. The exporter itself gets no token.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gpuyard-metrics-proxy
  namespace: "gpuyard"
automountServiceAccountToken: false
---
# Source: gpuyard/templates/metrics-access.yaml
# Kubernetes puts a token into this Secret, and revokes it when the Secret is deleted.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: gpuyard-metrics-reader
  namespace: "gpuyard"
  annotations:
    kubernetes.io/service-account.name: gpuyard-metrics-reader
---
# Source: gpuyard/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuyard-agent
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, create, update, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, patch]
  - apiGroups: [gpuyard.dev]
    resources: [physicalgpus]
    verbs: [list, watch, create, patch, delete]
  - apiGroups: [gpuyard.dev]
    resources: [physicalgpus/status]
    verbs: [patch]
  - apiGroups: [gpuyard.dev]
    resources: [gpuclasses, gpucordons, gpuhealthrecords, gpupartitionlayouts]
    verbs: [list, watch]
  # An Event about a pod must be in the pod's namespace.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # The agent checks who is asking for its journal.
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
# Source: gpuyard/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuyard-controller
rules:
  - apiGroups: [gpuyard.dev]
    resources: [clusterpolicies, gpurecoveryplans]
    verbs: [list, watch, patch]
  - apiGroups: [gpuyard.dev]
    resources: [gpudrivers, gpufirmwareupdates]
    verbs: [list, watch]
  - apiGroups: [gpuyard.dev]
    resources: [gpudrivers/status, gpufirmwareupdates/status, gpurecoveryplans/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes/status]
    verbs: [patch]
  - apiGroups: [gpuyard.dev]
    resources: [clusterpolicies/status, physicalgpus/status, gpuclasses/status, gpucordons/status, gpupartitionlayouts/status]
    verbs: [patch]
  - apiGroups: [gpuyard.dev]
    resources: [gpuclasses, gpucordons, gpupartitionlayouts]
    verbs: [list, watch]
  # A remediation holds its GPU out of service with a GPUCordon.
  - apiGroups: [gpuyard.dev]
    resources: [gpucordons]
    verbs: [create, delete]
  - apiGroups: [gpuyard.dev]
    resources: [gpuremediations]
    verbs: [list, watch, create, delete]
  - apiGroups: [gpuyard.dev]
    resources: [gpuremediations/status]
    verbs: [patch]
  - apiGroups: [gpuyard.dev]
    resources: [gpuhealthrecords]
    verbs: [list, watch, create, update, delete]
  # The controller finds the top owner of a workload that a GPU's fault may be blamed on.
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get]
  - apiGroups: [apps]
    resources: [statefulsets]
    verbs: [get]
  # An Event about a pod must be in the pod's namespace.
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [gpuyard.dev]
    resources: [physicalgpus]
    verbs: [list, watch, patch, deletecollection]
  - apiGroups: [gpuyard.dev]
    resources: [physicalgpus/journal]
    verbs: [get]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, patch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices]
    verbs: [list, watch, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims, resourceclaimtemplates, devicetaintrules]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: ["gpuyard"]
    verbs: [get, patch]
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: ["kueue-manager-config"]
    verbs: [list, watch]
  # The controller checks whether the history's backup can have a volume.
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [list]
  # Release 0.1.0 watches all of these in every namespace, and its controller still runs during an upgrade.
  # The present controller needs the DaemonSets and pods too, to find a vendor's operator and its plugins.
  - apiGroups: [""]
    resources: [namespaces, nodes, pods, services]
    verbs: [list, watch]
  - apiGroups: ["apiextensions.k8s.io"]
    resources: [customresourcedefinitions]
    verbs: [list, watch]
  - apiGroups: ["apps"]
    resources: [daemonsets]
    verbs: [list, watch]
  - apiGroups: ["kmm.sigs.x-k8s.io"]
    resources: [modules]
    verbs: [list, watch]
  - apiGroups: ["monitoring.coreos.com"]
    resources: [servicemonitors, prometheusrules]
    verbs: [list, watch]
  # No RuntimeClass is created while NVIDIA's GPU Operator has a policy, because it could not create its own.
  - apiGroups: [nvidia.com]
    resources: [clusterpolicies]
    verbs: [list, watch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [resourceflavors, clusterqueues, localqueues]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [nfd.k8s-sigs.io]
    resources: [nodefeaturerules]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [node.k8s.io]
    resources: [runtimeclasses]
    verbs: [get, list, watch, create, update, patch, delete]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses]
    verbs: [get, list, watch, create, update, patch, delete]
---
# Source: gpuyard/templates/accounts.yaml
# This role allows `kubectl gpu explain` and `free`. It shows no pod or claim, so any tenant may have it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuyard-tenant
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list]
  - apiGroups: ["gpuyard.dev"]
    resources: [gpuclasses, physicalgpus]
    verbs: [get, list]
  - apiGroups: ["resource.k8s.io"]
    resources: [deviceclasses, resourceslices, devicetaintrules]
    verbs: [get, list]
---
# Source: gpuyard/templates/accounts.yaml
# This role allows every command that only reads, and `kubectl gpu cordon`, `drain`, `uncordon` and `clear-faults`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuyard-on-call
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list]
  - apiGroups: ["gpuyard.dev"]
    resources: [gpuclasses, physicalgpus]
    verbs: [get, list]
  - apiGroups: ["resource.k8s.io"]
    resources: [deviceclasses, resourceslices, devicetaintrules]
    verbs: [get, list]
  - apiGroups: [gpuyard.dev]
    resources: [gpucordons]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [gpuyard.dev]
    resources: [physicalgpus]
    verbs: [watch, patch]
  - apiGroups: [gpuyard.dev]
    resources: [gpuhealthrecords]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [pods, events]
    verbs: [get, list]
  - apiGroups: ["apps"]
    resources: [deployments, replicasets, statefulsets, daemonsets]
    verbs: [get, list]
  - apiGroups: ["batch"]
    resources: [jobs, cronjobs]
    verbs: [get, list]
  - apiGroups: ["gpuyard.dev"]
    resources: [clusterpolicies, gpudrivers, gpupartitionlayouts, gpurecoveryplans, gpuremediations]
    verbs: [get, list]
  - apiGroups: ["kueue.x-k8s.io"]
    resources: [workloads]
    verbs: [get, list]
  - apiGroups: ["node.k8s.io"]
    resources: [runtimeclasses]
    verbs: [get, list]
  - apiGroups: ["nvidia.com"]
    resources: [clusterpolicies]
    verbs: [get, list]
  - apiGroups: ["policy"]
    resources: [poddisruptionbudgets]
    verbs: [get, list]
  - apiGroups: ["resource.k8s.io"]
    resources: [resourceclaims, resourceclaimtemplates]
    verbs: [get, list]
  # `kubectl gpu migrate plan` predicts a node from these.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: ["kueue-manager-config"]
    verbs: [get]
---
# Source: gpuyard/templates/accounts.yaml
# Together with gpuyard-on-call, this role allows `kubectl gpu upgrade`, `recovery`, `remediation`, `migrate` and `smoke`.
# Whoever has it can run any image as root on a GPU node.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuyard-maintainer
rules:
  - apiGroups: [gpuyard.dev]
    resources: [clusterpolicies, gpudrivers, gpurecoveryplans, gpuremediations]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes, nodes/status]
    verbs: [patch]
---
# Source: gpuyard/templates/metrics-access.yaml
# Whoever has this role gets the names of tenants' pods in the GPUs' metrics. The subresource is not served,
# so the role allows nothing on the API server.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuyard-metrics-reader
rules:
  - apiGroups: [gpuyard.dev]
    resources: [physicalgpus/metrics]
    verbs: [get]
---
# Source: gpuyard/templates/metrics-access.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuyard-metrics-proxy
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
  - apiGroups: [authorization.k8s.io]
    resources: [subjectaccessreviews]
    verbs: [create]
---
# Source: gpuyard/templates/mps-access.yaml
# From 1.36, Kubernetes also requires this permission, and checks it only cluster-wide. By itself it allows nothing.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuyard-mps-allocator
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/binding]
    verbs: [patch]
---
# Source: gpuyard/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuyard-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuyard-agent}
subjects:
  - {kind: ServiceAccount, name: gpuyard-agent, namespace: "gpuyard"}
---
# Source: gpuyard/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuyard-controller
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuyard-controller}
subjects:
  - {kind: ServiceAccount, name: gpuyard-controller, namespace: "gpuyard"}
---
# Source: gpuyard/templates/metrics-access.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuyard-metrics-reader
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuyard-metrics-reader}
subjects:
  - {kind: ServiceAccount, name: gpuyard-metrics-reader, namespace: "gpuyard"}
---
# Source: gpuyard/templates/metrics-access.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuyard-metrics-proxy
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuyard-metrics-proxy}
subjects:
  - {kind: ServiceAccount, name: gpuyard-metrics-proxy, namespace: "gpuyard"}

---
# Source: gpuyard/templates/mps-access.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: gpuyard-mps-allocator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: gpuyard-mps-allocator}
subjects:
  - {kind: ServiceAccount, name: gpuyard-controller, namespace: "gpuyard"}

---
# Source: gpuyard/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuyard-controller
  namespace: "gpuyard"
rules:
  - apiGroups: [""]
    resources: [services, configmaps]
    verbs: [get, create, update, patch, delete]
  - apiGroups: ["apps"]
    resources: [daemonsets]
    verbs: [get, create, update, patch, delete]
  - apiGroups: ["kmm.sigs.x-k8s.io"]
    resources: [modules]
    verbs: [get, create, update, patch, delete]
  - apiGroups: ["monitoring.coreos.com"]
    resources: [servicemonitors, prometheusrules]
    verbs: [get, create, update, patch, delete]
  - apiGroups: ["resource.k8s.io"]
    resources: [resourceclaimtemplates]
    verbs: [get, create, update, patch, delete]
  - apiGroups: [""]
    resources: [pods, secrets]
    verbs: [get]
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, create]
  # Only a DaemonSet's Events say why its pods are rejected.
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  # The controller runs validation pods, and replaces the pods of drivers and of vendors' exporters.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, patch, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, create, delete]
  # A validation stage in the operator's own image says in its log why it failed.
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [get, list, create, delete]
  - apiGroups: [apps]
    resources: [deployments]
    resourceNames: [gpuyard-controller]
    verbs: [get]
  # The controller requests tokens that are valid for one agent's journal and for nothing else.
  - apiGroups: [""]
    resources: [serviceaccounts/token]
    resourceNames: [gpuyard-controller]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update]
---
# Source: gpuyard/templates/accounts.yaml
# This role allows `kubectl gpu find`, `history`, `usage`, `idle`, `report` and `top`, which show every tenant's pods.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuyard-history-reader
  namespace: "gpuyard"
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gpuyard-controller]
    verbs: [get]
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]

---
# Source: gpuyard/templates/mps-access.yaml
# The controller allocates the claims of its MPS pods and of the pods that validate an out-of-service GPU.
# It can change no claim's status in another namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuyard-mps-allocator
  namespace: "gpuyard"
rules:
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/status]
    verbs: [patch]
---
# Source: gpuyard/templates/accounts.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuyard-controller
  namespace: "gpuyard"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuyard-controller}
subjects:
  - {kind: ServiceAccount, name: gpuyard-controller, namespace: "gpuyard"}
---
# Source: gpuyard/templates/mps-access.yaml
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: gpuyard-mps-allocator
  namespace: "gpuyard"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: gpuyard-mps-allocator}
subjects:
  - {kind: ServiceAccount, name: gpuyard-controller, namespace: "gpuyard"}
---
# Source: gpuyard/templates/controller.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpuyard-controller
  namespace: "gpuyard"
  labels: {app.kubernetes.io/name: gpuyard-controller}
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: gpuyard-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpuyard-controller}
    spec:
      serviceAccountName: gpuyard-controller
      # No user ID is set, because the image has one and OpenShift assigns its own.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      nodeSelector: {"kubernetes.io/os":"linux"}
      # Prefer nodes without GPUs. Tenants' code runs on GPU nodes, and whoever takes over a node gets its pods' tokens.
      affinity:
        nodeAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              preference:
                matchExpressions:
                  - {key: gpuyard.dev/gpu.present, operator: DoesNotExist}
                  - {key: nvidia.com/gpu.present, operator: DoesNotExist}
                  - {key: intel.feature.node.kubernetes.io/gpu, operator: DoesNotExist}
                  - {key: cloud.google.com/gke-accelerator, operator: DoesNotExist}
                  - {key: kubernetes.azure.com/accelerator, operator: DoesNotExist}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: gpuyard-controller}
      containers:
        - name: controller
          image: "gpuyard:0.1.0"
          imagePullPolicy: IfNotPresent
          resources: {"requests":{"cpu":"10m","memory":"192Mi"}}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          args:
            - controller
            - "--agent-priority-class=system-node-critical"
            - "--agent-resources={\"requests\":{\"cpu\":\"10m\",\"memory\":\"128Mi\"}}"
            - "--cdi-dir=/var/run/cdi"
            - "--host-root=/"
            - "--kubelet-root=/var/lib/kubelet"
            - "--kueue-config=kueue-system/kueue-manager-config"
            - "--log-level=info"
            - "--namespace-labels=resource.kubernetes.io/admin-access=true,pod-security.kubernetes.io/enforce=privileged"
            - "--pull-policy=IfNotPresent"
            - "--pull-secrets="
            - --history-dir=/history
            - --history-ephemeral
            - --history-backup=on
            - "--history-backup-size=10Gi"
          env:
            - {name: GPUYARD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: GPUYARD_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
          ports: [{name: probes, containerPort: 8081}]
          startupProbe: {httpGet: {path: /healthz, port: probes}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /healthz, port: probes}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: probes}, periodSeconds: 2, timeoutSeconds: 5}
          volumeMounts: [{name: history, mountPath: /history}]
      volumes:
        - name: history
          emptyDir: {}
---
# Source: gpuyard/templates/controller.yaml
# The controller could create its Lease itself, but an uninstall would then leave it behind.
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: gpuyard-controller
  namespace: "gpuyard"

---
# Source: gpuyard/templates/agent-confinement.yaml
# Lets an agent write only the objects of its own node, which RBAC cannot express.
# A token that is bound to a pod or a Node carries the node's name.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuyard-agent
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [resourceslices]
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [events]
      - apiGroups: [gpuyard.dev]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: [physicalgpus, physicalgpus/status]
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [pods]
  matchConditions:
    - name: is-the-agent
      # This matches any namespace. If it named a wrong one, the policy would silently match nothing.
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:gpuyard-agent$')
  variables:
    - name: node
      expression: request.userInfo.extra[?'authentication.kubernetes.io/node-name'][0].orValue('')
    - name: target
      expression: "request.operation == 'DELETE' ? oldObject : object"
    - name: resource
      expression: request.resource.resource
    - name: isAboutPod
      expression: variables.resource == 'events' && variables.target.involvedObject.?kind.orValue('') == 'Pod'
  validations:
    - expression: variables.node != ''
      reason: Forbidden
      message: the agent's token must be bound to its pod or to its Node
    # A slice in another node's pool, at a higher generation, would hide that node's GPUs.
    - expression: >-
        variables.resource != 'resourceslices' || (
          variables.target.spec.?nodeName.orValue('') == variables.node &&
          (request.operation == 'DELETE' || variables.target.spec.pool.name == variables.node) &&
          variables.target.spec.driver in ["gpu.nvidia.com","gpu.intel.com"])
      reason: Forbidden
      messageExpression: "'the agent on ' + variables.node + ' may write only the GPU slices of that node'"
    - expression: >-
        variables.resource != 'events' || variables.isAboutPod || (
          request.namespace == 'kube-system' &&
          variables.target.involvedObject.?kind.orValue('') == 'Node' &&
          variables.target.involvedObject.?name.orValue('') == variables.node)
      reason: Forbidden
      messageExpression: "'the agent on ' + variables.node + ' may write only Events about that node'"
    # A policy cannot look up a pod's node. So the Event must name its own, which a reader can compare.
    - expression: >-
        !variables.isAboutPod || (
          variables.target.involvedObject.?namespace.orValue('') == request.namespace &&
          variables.target.?type.orValue('') == 'Warning' &&
          variables.target.?reason.orValue('') in
            ['GPUFault', 'GPUTransientError', 'GPUApplicationError', 'GPUUnattributedError'] &&
          variables.target.?source.?component.orValue('') == 'gpuyard-agent' &&
          variables.target.?source.?host.orValue('') == variables.node &&
          variables.target.?reportingComponent.orValue('') == 'gpuyard-agent' &&
          variables.target.?reportingInstance.orValue('') ==
            (size(variables.node) > 128 ? variables.node.substring(0, 128) : variables.node))
      reason: Forbidden
      messageExpression: >-
        'the agent on ' + variables.node + ' may write only its own Warnings about GPUs on a pod'
    # A very long node name is cut short in the name of a PhysicalGPU.
    - expression: >-
        variables.resource != 'physicalgpus' || [object, oldObject].all(gpu, gpu == null || (
          gpu.metadata.?annotations[?'gpuyard.dev/node'].orValue('') == variables.node &&
          gpu.?status.?nodeInfo.?nodeName.orValue(variables.node) == variables.node &&
          (size(variables.node) > 230 ? gpu.metadata.name.startsWith(variables.node.substring(0, 190)) :
            gpu.metadata.name.startsWith(variables.node + '-') &&
            gpu.metadata.name.substring(size(variables.node)).matches('^-[0-9a-f]{4,8}(-[0-9a-f]{2}){2}-[0-7]$'))))
      reason: Forbidden
      messageExpression: "'the agent on ' + variables.node + ' may write only the PhysicalGPUs of that node'"
    - expression: >-
        variables.resource != 'pods' || (
          oldObject.spec.?nodeName.orValue('') == variables.node &&
          object.spec == oldObject.spec &&
          object.metadata.?labels == oldObject.metadata.?labels &&
          object.metadata.?finalizers == oldObject.metadata.?finalizers &&
          object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
          object.metadata.?generateName == oldObject.metadata.?generateName &&
          [object, oldObject].all(pod, pod.metadata.?annotations.orValue({}).all(key,
            key == 'dgxc.nvidia.com/devices' ||
            object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])))
      reason: Forbidden
      messageExpression: >-
        'the agent on ' + variables.node + ' may write only dgxc.nvidia.com/devices, on the pods of that node'
---
# Source: gpuyard/templates/annotation-confinement.yaml
# NVIDIA's NVSentinel reads this annotation to choose which pods to drain from a faulty GPU,
# so a pod's owner may not edit it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuyard-devices-annotation
spec:
  # An error in this policy must not block the updates of every pod in the cluster.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        operations: [UPDATE]
        resources: [pods]
  matchConditions:
    - name: annotation-changes
      expression: >-
        object.metadata.?annotations[?'dgxc.nvidia.com/devices'].orValue('') !=
        oldObject.metadata.?annotations[?'dgxc.nvidia.com/devices'].orValue('')
  validations:
    # This rejects tenants, who may create pods but cannot patch them cluster-wide.
    # The agent and NVSentinel's own collector may create no pod.
    - expression: >-
        authorizer.group('').resource('pods').check('patch').allowed() ||
        !authorizer.group('').resource('pods').namespace(request.namespace).check('create').allowed()
      reason: Forbidden
      message: the annotation dgxc.nvidia.com/devices says which GPUs the pod has, and only its node's agent sets it
---
# Source: gpuyard/templates/policy-checks.yaml
# Warns about doubtful settings in a ClusterPolicy. A CRD's own validation rules can only reject.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuyard-policy-warnings
spec:
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [gpuyard.dev]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [clusterpolicies]
  matchConditions:
    - name: spec-changes
      expression: oldObject == null || object.spec != oldObject.spec
  variables:
    - name: otlp
      expression: object.spec.?otlp.or(object.spec.?xpu.?otlp).orValue({})
    - name: transport
      expression: variables.otlp.?grpc.or(variables.otlp.?http).orValue({})
    - name: path
      expression: >-
        (has(object.spec.otlp) ? 'spec.otlp.' : 'spec.xpu.otlp.') + (has(variables.otlp.grpc) ? 'grpc' : 'http')
    - name: headers
      expression: variables.transport.?headers.orValue([])
  validations:
    - expression: object.spec.resourceRegistration != 'dp' || object.spec.?dp.?levelzero.orValue('') == ''
      message: spec.dp.levelzero is obsolete, and is ignored
    - expression: size(variables.headers) == 0 || !variables.transport.?endpoint.orValue('').matches('^(?i)http://')
      messageExpression: variables.path + '.headers are sent unencrypted, as the endpoint is http://'
    - expression: "!variables.transport.?tls.?insecureSkipVerify.orValue(false)"
      messageExpression: variables.path + '.tls.insecureSkipVerify trusts any server; use it only for tests'
    - expression: >-
        !variables.path.endsWith('grpc') || !variables.headers.exists(header, header.name.lowerAscii() in [
          'content-type', 'te', 'user-agent', 'host', 'connection', 'keep-alive', 'proxy-connection',
          'transfer-encoding', 'upgrade'])
      messageExpression: variables.path + '.headers has a name that gRPC reserves, so it may be dropped or break the call'
---
# Source: gpuyard/templates/policy-checks.yaml
# Rejects a policy for a limit that depends on the release's namespace, which a CRD's rules do not know.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuyard-policy-limits
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [gpuyard.dev]
        apiVersions: [v1alpha1]
        operations: [CREATE, UPDATE]
        resources: [clusterpolicies]
  matchConditions:
    - name: spec-changes
      expression: oldObject == null || object.spec != oldObject.spec
  variables:
    - name: module
      expression: "'gpuyard.' + object.metadata.name + '-gpu'"
  validations:
    - expression: object.spec.?kernelModule.?version.orValue('') == '' || size(variables.module) <= 39
      messageExpression: >-
        'spec.kernelModule.version needs a node label with ' + variables.module +
        ' in its key, which may be 39 characters at most; give the policy a shorter name'
---
# Source: gpuyard/templates/taint-confinement.yaml
# Limits who may tolerate gpuyard's device taints. Such a claim gets GPUs that are out of service,
# and a drain does not evict its pods.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: gpuyard-tolerations
spec:
  failurePolicy: Fail
  matchConstraints:
    # Kubernetes lets claims in these namespaces have any device already.
    namespaceSelector:
      matchExpressions:
        - {key: resource.kubernetes.io/admin-access, operator: NotIn, values: ["true"]}
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        operations: [CREATE]
        resources: [resourceclaims, resourceclaimtemplates]
  variables:
    - name: requests
      expression: >-
        (request.resource.resource == 'resourceclaims' ? dyn(object).?spec : dyn(object).?spec.?spec)
        .?devices.?requests.orValue([])
    # A toleration with no key covers every taint, which matters here only for a class of GPUs.
    - name: tolerates
      expression: >-
        variables.requests.exists(r, (has(r.exactly) ? [r.exactly] : r.?firstAvailable.orValue([])).exists(form,
          form.?tolerations.orValue([]).exists(t, t.?effect.orValue('') != 'NoExecute' && (
            t.?key.orValue('').startsWith('gpuyard.dev/') || (t.?key.orValue('') == '' &&
              form.deviceClassName.matches('(^|[.])(gpuyard[.]dev|gpu[.]nvidia[.]com|gpu[.]intel[.]com|mig[.]nvidia[.]com|vfio[.]gpu[.]nvidia[.]com|gpu-vfio[.]intel[.]com)$'))))))
  validations:
    # Whoever may write a claim's status can allocate it anything. That is how Kubernetes creates claims from templates.
    # A third check would exceed the cost that one expression may have.
    - expression: >-
        !variables.tolerates ||
        authorizer.group('gpuyard.dev').resource('gpucordons').check('delete').allowed() ||
        authorizer.group('resource.k8s.io').resource('resourceclaims').subresource('status')
        .namespace(request.namespace).check('patch').allowed()
      reason: Forbidden
      message: >-
        a toleration of the taints under gpuyard.dev/ gives a claim GPUs that are out of service, and needs the
        role gpuyard-on-call; remove it, or name the key of the taint that you mean
---
# Source: gpuyard/templates/agent-confinement.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuyard-agent
spec:
  policyName: gpuyard-agent
  validationActions: [Deny]

---
# Source: gpuyard/templates/annotation-confinement.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuyard-devices-annotation
spec:
  policyName: gpuyard-devices-annotation
  validationActions: [Deny]

---
# Source: gpuyard/templates/policy-checks.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuyard-policy-warnings
spec:
  policyName: gpuyard-policy-warnings
  validationActions: [Warn]
---
# Source: gpuyard/templates/policy-checks.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuyard-policy-limits
spec:
  policyName: gpuyard-policy-limits
  validationActions: [Deny]

---
# Source: gpuyard/templates/taint-confinement.yaml
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: gpuyard-tolerations
spec:
  policyName: gpuyard-tolerations
  validationActions: [Deny]
