# kubectl create secret generic multiworld --from-literal=secret="$(openssl rand -hex 32)"
# kubectl apply -f examples/deployment/kubernetes.yaml

# A service without an address of its own gives each pod a DNS name, such as workers-0.workers.
apiVersion: v1
kind: Service
metadata:
  name: workers
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app: workers
---
apiVersion: batch/v1
kind: Job
metadata:
  name: workers
spec:
  completionMode: Indexed # Each pod gets a number, and the host name workers-<number>.
  completions: 3
  parallelism: 3
  backoffLimitPerIndex: 0 # A pod that fails is not replaced, and does not end the others.
  template:
    metadata:
      labels:
        app: workers
    spec:
      subdomain: workers
      restartPolicy: Never
      containers:
        - name: worker
          image: multiworld # Built from the Dockerfile in this folder.
          command: [python, examples/deployment/worker.py]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: WORLD_SIZE
              value: "3"
            - name: MASTER_ADDR
              value: workers-0.workers
            - name: MASTER_PORT
              value: "29400"
            - name: MULTIWORLD_PORTS
              value: "30000"
            - name: MULTIWORLD_SECRET
              valueFrom:
                secretKeyRef:
                  name: multiworld
                  key: secret
---
# Only the job's own pods may connect to its ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: workers
spec:
  podSelector:
    matchLabels:
      app: workers
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app: workers
      ports:
        - port: 29400
        - port: 30000
