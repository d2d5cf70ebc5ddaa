# The agent calls the first model, and the edge turns to the second once a context has read a chart.
# For ADK, give both models `dialect: gemini` and Gemini's addresses.
home: home
as: assistant
listen: 127.0.0.1:8443
upstream: http://127.0.0.1:9000
services:
  public-model:
    url: https://vendor.example/v1
    dialect: openai
    key-file: vendor.key
    alternatives: hospital-model
  hospital-model: {url: "https://models.mercy.example/v1", dialect: openai}
  ehr: {url: "https://ehr.mercy.example/mcp", dialect: mcp}
