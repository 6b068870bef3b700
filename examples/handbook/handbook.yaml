# Questions and documents of your own. These describe a made-up research station.
task: handbook
extends: agentic_rag_mini
env:
  questions: test.csv
  corpus: documents
  retriever: faiss  # or leave out these two lines, and BM25 searches with no index
  index: documents.index
