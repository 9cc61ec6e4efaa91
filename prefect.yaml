# Deploys the flows to a process work pool named lmcore, whose workers have lmcore installed.
# LMCORE_RECIPE is the recipe's absolute path on those workers. docs/schedules.md has the steps.
name: lmcore

pull:
  # Prefect imports from the working folder first, and the recipe's may have a flows/ or tasks.py of its own.
  - prefect.deployments.steps.set_working_directory:
      directory: /

definitions:
  deployment: &deployment
    work_pool: {name: lmcore}
    parameters: {recipe: "{{ $LMCORE_RECIPE }}"}
    concurrency_limit: {limit: 1, collision_strategy: CANCEL_NEW}

deployments:
  - <<: *deployment
    name: nightly
    entrypoint: flows.pipeline.pipeline
    schedules:
      - {cron: "0 2 * * *", timezone: UTC}
  - <<: *deployment
    name: prepare
    entrypoint: flows.pipeline.prepare
  - <<: *deployment
    name: train
    entrypoint: flows.pipeline.train
