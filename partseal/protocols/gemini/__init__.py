"""The Gemini API: generation, token counting, embeddings, files, cached contents and models."""
