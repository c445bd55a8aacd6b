# With no database, LiteLLM prices each call but neither reserves nor stores anything.
model_list:
  - model_name: "@MODEL@"
    litellm_params:
      model: openai/@MODEL@
      api_base: https://localhost:@ORIGIN_PORT@/v1
      api_key: os.environ/OPENAI_API_KEY

litellm_settings:
  telemetry: false
  num_retries: 0

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY
