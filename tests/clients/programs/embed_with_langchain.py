"""LangChain's embeddings against a gateway: python embed_with_langchain.py BASE_URL MODEL TEXT... It prints JSON."""

import json
import sys

from langchain_openai import OpenAIEmbeddings

base_url, model, *texts = sys.argv[1:]
# By default it would send the ids of OpenAI's tokenizer, which are refused.
embeddings = OpenAIEmbeddings(base_url=base_url, model=model, check_embedding_ctx_length=False, max_retries=0)
print(json.dumps({"documents": embeddings.embed_documents(texts), "query": embeddings.embed_query(texts[0])}))
