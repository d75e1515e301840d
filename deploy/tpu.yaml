# One server on a v6e-16 slice on GKE: four hosts of four chips. See docs/cloud.md.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: callwright-tpu
spec:
  replicas: 4
  serviceName: callwright-hosts
  # No host is ready until all have started, and hosts of two versions must not meet.
  podManagementPolicy: Parallel
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: {app: callwright-tpu}
  template:
    metadata:
      labels: {app: callwright-tpu}
    spec:
      nodeSelector:
        cloud.google.com/gke-tpu-accelerator: tpu-v6e-slice
        cloud.google.com/gke-tpu-topology: 4x4
      affinity:
        # A node pool is one slice, and the cluster may have several.
        podAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: cloud.google.com/gke-nodepool
              labelSelector:
                matchLabels: {app: callwright-tpu}
      serviceAccountName: callwright
      enableServiceLinks: false # Services would add CALLWRIGHT_* variables of their own
      terminationGracePeriodSeconds: 140
      containers:
        - name: callwright
          image: callwright:tpu
          args: [serve, "gs://BUCKET/CHECKPOINT", --host=0.0.0.0, --drain-timeout=120]
          env:
            - name: CALLWRIGHT_API_KEY
              valueFrom:
                secretKeyRef: {name: callwright, key: api-key}
            - name: CALLWRIGHT_COORDINATOR
              value: callwright-tpu-0.callwright-hosts:8476
            - name: CALLWRIGHT_NUM_PROCESSES
              value: "4"
            - name: CALLWRIGHT_PROCESS_ID
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            # libtpu needs these two. GKE sets them for an indexed Job, but not for a StatefulSet.
            - name: TPU_WORKER_ID
              value: $(CALLWRIGHT_PROCESS_ID)
            - name: TPU_WORKER_HOSTNAMES
              value: "callwright-tpu-0.callwright-hosts,callwright-tpu-1.callwright-hosts,\
                callwright-tpu-2.callwright-hosts,callwright-tpu-3.callwright-hosts"
            - name: JAX_PLATFORMS # fail if there is no TPU, rather than fall back
              value: tpu,cpu
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {google.com/tpu: 4}
          # Only process 0 serves HTTP. The others exit when it does.
          startupProbe:
            exec: &health
              command:
                - sh
                - -c
                - >-
                  [ "$CALLWRIGHT_PROCESS_ID" != 0 ] || python -c
                  "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"
            timeoutSeconds: 5
            failureThreshold: 360 # an hour to load and compile
          readinessProbe: {exec: *health, timeoutSeconds: 5}
          livenessProbe: {exec: *health, timeoutSeconds: 5, failureThreshold: 6}
          lifecycle:
            # The other hosts must keep running while process 0 drains. It then stops them.
            preStop:
              exec:
                command: [sh, -c, '[ "$CALLWRIGHT_PROCESS_ID" = 0 ] || sleep 130']
          securityContext: {runAsNonRoot: true, allowPrivilegeEscalation: false}
          volumeMounts:
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: cache, emptyDir: {}}
---
# Gives each host a name, which must resolve before any host is ready.
apiVersion: v1
kind: Service
metadata:
  name: callwright-hosts
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: callwright-tpu}
---
apiVersion: v1
kind: Service
metadata:
  name: callwright-tpu
spec:
  selector: {statefulset.kubernetes.io/pod-name: callwright-tpu-0}
  ports:
    - {name: http, port: 8000, targetPort: http}
