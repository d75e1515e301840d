# A gateway in front of the replicas of gpu.yaml. An endpoint picker sends each request to a replica
# that has its prefix cached, and room for it. See docs/cloud.md.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: callwright
spec:
  selector:
    matchLabels: {app: callwright-gpu}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: callwright-picker
    port: {number: 9002}
    failureMode: FailOpen # with no picker, the gateway chooses
---
apiVersion: gateway.networking.k8s.io/v1
kind: Gateway
metadata:
  name: callwright
spec:
  gatewayClassName: gke-l7-rilb
  listeners:
    - {name: http, port: 80, protocol: HTTP}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: callwright
spec:
  parentRefs:
    - name: callwright
  rules:
    - matches: # not /metrics, which needs no key
        - path: {type: PathPrefix, value: /v1}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: callwright}
---
# This and the next are for GKE's gateway. Another one has settings of its own for them.
apiVersion: networking.gke.io/v1
kind: HealthCheckPolicy
metadata:
  name: callwright
spec:
  targetRef: {group: inference.networking.k8s.io, kind: InferencePool, name: callwright}
  default:
    config:
      type: HTTP
      httpHealthCheck: {requestPath: /health, port: 8000}
---
apiVersion: networking.gke.io/v1
kind: GCPBackendPolicy
metadata:
  name: callwright
spec:
  targetRef: {group: inference.networking.k8s.io, kind: InferencePool, name: callwright}
  default:
    timeoutSec: 3600 # a reply that is not streamed is silent until it ends
    connectionDraining: {drainingTimeoutSec: 1860}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: callwright-picker
spec:
  replicas: 2 # only the leader is ready, since it alone knows where prefixes have gone
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: callwright-picker}
  template:
    metadata:
      labels: {app: callwright-picker}
    spec:
      serviceAccountName: callwright-picker
      terminationGracePeriodSeconds: 1870 # replies stream through it
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          minDomains: 2
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app: callwright-picker}
      containers:
        - name: picker
          image: ENDPOINT_PICKER_IMAGE
          args:
            - --pool-name=callwright
            - --pool-namespace=$(NAMESPACE)
            - --config-file=/config/plugins.yaml
            - --ha-enable-leader-election
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: POD_NAME
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          ports:
            - {name: grpc, containerPort: 9002}
          resources:
            requests: {cpu: 2, memory: 4Gi}
          livenessProbe:
            grpc: {port: 9003, service: liveness}
          readinessProbe:
            grpc: {port: 9003, service: readiness}
            periodSeconds: 2
          securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: config, mountPath: /config}
      volumes:
        - name: config
          configMap: {name: callwright-picker}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: callwright-picker
data:
  plugins.yaml: |
    apiVersion: inference.networking.x-k8s.io/v1alpha1
    kind: EndpointPickerConfig
    plugins:
      - type: prefix-cache-scorer
      - type: queue-scorer
      - type: kv-cache-utilization-scorer
    schedulingProfiles:
      - name: default
        plugins: # a cached prefix outweighs one sign of load, but not both
          - {pluginRef: prefix-cache-scorer, weight: 3}
          - {pluginRef: queue-scorer, weight: 2}
          - {pluginRef: kv-cache-utilization-scorer, weight: 2}
---
apiVersion: v1
kind: Service
metadata:
  name: callwright-picker
spec:
  selector: {app: callwright-picker}
  ports:
    - {name: grpc, port: 9002, targetPort: grpc, appProtocol: http2}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: callwright-picker
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: callwright-picker
rules:
  - {apiGroups: [""], resources: [pods], verbs: [get, list, watch]}
  - apiGroups: [inference.networking.k8s.io, inference.networking.x-k8s.io]
    resources: [inferencepools, inferenceobjectives, inferencemodelrewrites]
    verbs: [get, list, watch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, patch]
  - {apiGroups: [""], resources: [events], verbs: [create, patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: callwright-picker
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: callwright-picker}
subjects:
  - {kind: ServiceAccount, name: callwright-picker}
