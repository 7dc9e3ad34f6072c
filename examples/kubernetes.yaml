# Build the Dockerfile, put the image where the cluster can pull it, and name it below. Then:
#   kubectl create secret generic stoker --from-literal=api-key=KEY
#   kubectl apply -f examples/kubernetes.yaml
# It needs Kubernetes 1.30. docs/deployment.md explains the behaviour that these numbers rest on.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stoker
spec:
  replicas: 1
  selector:
    matchLabels: {app: stoker}
  template:
    metadata:
      labels: {app: stoker}
    spec:
      terminationGracePeriodSeconds: 40 # longer than preStop and --shutdown-timeout together
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: stoker
          image: stoker:0.1.0
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --shutdown-timeout=25
            - --max-queued-bytes=512M
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: stoker, key: api-key}
          ports:
            - {name: http, containerPort: 8000}
          # stoker reads the limits. It runs a thread for each whole CPU, and the KV cache grows to
          # half of the memory that the model leaves, so --max-queued-bytes must fit in the rest.
          resources:
            requests: {cpu: "2", memory: 4Gi, ephemeral-storage: 2Gi}
            limits: {cpu: "2", memory: 4Gi}
          # The port is open while the model loads, so a TCP probe would pass too soon.
          startupProbe: # ten minutes for the download
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 2
          livenessProbe: # a busy server passes, and a stuck one does not end itself
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop: # SIGTERM refuses new requests, so let the Service stop sending them first
              sleep: {seconds: 5}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: cache, emptyDir: {}} # a PersistentVolumeClaim spares each new pod the download
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: stoker
spec:
  selector: {app: stoker}
  ports:
    - {name: http, port: 8000, targetPort: http}
