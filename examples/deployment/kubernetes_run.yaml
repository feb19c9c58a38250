# One launcher in each pod. It needs a volume claim named checkpoints that all pods can write to.
#
# kubectl create secret generic multiworld --from-literal=secret="$(openssl rand -hex 32)"
# kubectl apply -f examples/deployment/kubernetes_run.yaml

# The store has a pod of its own, so that it outlives any launcher.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: store
spec:
  strategy:
    type: Recreate # Two stores must never run at once.
  selector:
    matchLabels: {app: training, role: store}
  template:
    metadata:
      labels: {app: training, role: store}
    spec:
      containers:
        - name: store
          image: multiworld # Built from the Dockerfile in this folder.
          command: [multiworld, store, --listen, "0.0.0.0:29400"]
---
apiVersion: v1
kind: Service
metadata:
  name: store
spec:
  clusterIP: None
  selector: {app: training, role: store}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: training
spec:
  parallelism: 2 # Without `completions`, a lost pod is replaced until one pod has succeeded.
  backoffLimit: 2
  podFailurePolicy: # A preempted pod does not count towards that limit.
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
  template:
    metadata:
      labels: {app: training, role: launcher}
    spec:
      restartPolicy: Never
      shareProcessNamespace: true # The pod's first process then reaps a dead replica's children.
      terminationGracePeriodSeconds: 120
      containers:
        - name: launcher
          image: multiworld
          command:
            - multiworld
            - run
            - --store=store:29400
            - --run-id=$(JOB_UID)
            - --grace-period=100
            - --replicas=2
            - --initial-size=4
          args: [examples/train_transformer.py, --checkpoints=/checkpoints]
          env:
            - name: JOB_UID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/controller-uid']
            - name: MULTIWORLD_PORTS
              value: 30000-30007
            - name: MULTIWORLD_SECRET
              valueFrom:
                secretKeyRef:
                  name: multiworld
                  key: secret
          volumeMounts:
            - name: checkpoints
              mountPath: /checkpoints
      volumes:
        - name: checkpoints
          persistentVolumeClaim:
            claimName: checkpoints
---
# Only the job's own pods may connect to its ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: training
spec:
  podSelector:
    matchLabels: {app: training}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: training}
      ports:
        - port: 29400
        - port: 30000
          endPort: 30007
