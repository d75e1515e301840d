# Replicas of one H100 each on GKE, for inference-pool.yaml or router.yaml to choose among. See docs/cloud.md.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: callwright-gpu
spec:
  replicas: 2
  progressDeadlineSeconds: 3900
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1} # an update needs no spare GPU
  selector:
    matchLabels: {app: callwright-gpu}
  template:
    metadata:
      labels: {app: callwright-gpu}
    spec:
      nodeSelector:
        cloud.google.com/gke-accelerator: nvidia-h100-80gb
      serviceAccountName: callwright
      enableServiceLinks: false # Services would add CALLWRIGHT_* variables of their own
      terminationGracePeriodSeconds: 1870 # the preStop hook, then the drain
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          minDomains: 2
          whenUnsatisfiable: DoNotSchedule
          labelSelector:
            matchLabels: {app: callwright-gpu}
      containers:
        - name: callwright
          image: callwright:cuda
          args:
            - serve
            - gs://BUCKET/CHECKPOINT
            - --served-model-name=qwen
            - --host=0.0.0.0
            - --drain-timeout=1800
            - --public-metrics # the endpoint picker has no key
            - --host-cache-mib=32768
            - --log-format=json
          env:
            - name: CALLWRIGHT_API_KEY
              valueFrom:
                secretKeyRef: {name: callwright, key: api-key}
            - name: CALLWRIGHT_RESPONSE_STORE
              valueFrom:
                secretKeyRef: {name: callwright, key: response-store}
            - name: LD_LIBRARY_PATH # where GKE mounts the driver
              value: /usr/local/nvidia/lib64
            - name: JAX_PLATFORMS # fail if there is no GPU, rather than fall back
              value: cuda,cpu
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: 8, memory: 96Gi}
            limits: {nvidia.com/gpu: 1}
          startupProbe:
            httpGet: &health {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 360 # an hour to load and compile
          readinessProbe: {httpGet: *health, timeoutSeconds: 5}
          livenessProbe: {httpGet: *health, timeoutSeconds: 5, failureThreshold: 6}
          lifecycle:
            # Time for the router to see the pod leave DNS, before new requests are refused.
            preStop:
              exec:
                command: [sleep, "60"]
          securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
---
# Lists each ready replica in DNS, as an SRV record.
apiVersion: v1
kind: Service
metadata:
  name: callwright-replicas
spec:
  clusterIP: None
  selector: {app: callwright-gpu}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: callwright-gpu
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: callwright-gpu}
