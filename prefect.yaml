# Deploys the flows to a process work pool named lmcore, whose workers have lmcore installed.
# LMCORE_RECIPES is the folder that holds recipe.yaml on those workers.
name: lmcore

pull:
  - prefect.deployments.steps.set_working_directory:
      directory: "{{ $LMCORE_RECIPES }}"

definitions:
  work_pool: &work_pool
    name: lmcore
  parameters: &parameters
    recipe: recipe.yaml

deployments:
  - name: pipeline
    entrypoint: flows.pipeline.pipeline
    work_pool: *work_pool
    parameters: *parameters
  - name: prepare
    entrypoint: flows.pipeline.prepare
    work_pool: *work_pool
    parameters: *parameters
  - name: train
    entrypoint: flows.pipeline.train
    work_pool: *work_pool
    parameters: *parameters
