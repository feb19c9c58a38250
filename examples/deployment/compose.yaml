# One container on each host, on Docker's default kind of network, with published ports. On each:
#
#   RANK=0 WORLD_SIZE=2 MASTER_ADDR=10.0.0.1 HOST_IP=10.0.0.1 MULTIWORLD_SECRET=... \
#     docker compose -f examples/deployment/compose.yaml up
#
# MASTER_ADDR is the address of rank 0's host, and HOST_IP that of this host.
services:
  worker:
    image: multiworld # Built from the Dockerfile in this folder.
    command: [python, examples/deployment/worker.py]
    ports:
      - "29400:29400" # The store. Only rank 0 listens there.
      - "30000:30000"
    environment:
      RANK: ${RANK:?}
      WORLD_SIZE: ${WORLD_SIZE:?}
      MASTER_ADDR: ${MASTER_ADDR:?}
      MASTER_PORT: "29400"
      MULTIWORLD_PORTS: "30000"
      MULTIWORLD_ADVERTISE: ${HOST_IP:?}
      MULTIWORLD_SECRET: ${MULTIWORLD_SECRET:?}
