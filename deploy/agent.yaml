apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: gpuyard-agent
  namespace: gpuyard
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: gpuyard-agent}
  # The new agent serves before the old one stops, so no pod waits for an update.
  updateStrategy:
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: gpuyard-agent}
    spec:
      serviceAccountName: gpuyard-agent
      priorityClassName: system-node-critical
      nodeSelector: {kubernetes.io/os: linux}
      # Whatever a node is tainted for, its pods cannot terminate without the agent.
      tolerations: [{operator: Exists}]
      containers:
        - name: agent
          image: gpuyard:0.1.0
          args: [agent]
          env:
            - {name: GPUYARD_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: GPUYARD_HOST_ROOT, value: /host}
            - {name: GPUYARD_RUNTIME_HOST_ROOT, value: /}
          ports: [{name: metrics, containerPort: 9400}]
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, periodSeconds: 2, timeoutSeconds: 5}
          resources:
            requests: {cpu: 10m, memory: 128Mi}
          # Privileged to open the GPUs without claiming them.
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0, readOnlyRootFilesystem: true}
          volumeMounts:
            # With propagation, a driver container's late mount shows, and no pod's volume is kept busy.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: kubelet, mountPath: /var/lib/kubelet, mountPropagation: HostToContainer}
            - {name: cdi, mountPath: /var/run/cdi}
      volumes:
        - {name: host, hostPath: {path: /, type: Directory}}
        - {name: kubelet, hostPath: {path: /var/lib/kubelet, type: Directory}}
        - {name: cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
