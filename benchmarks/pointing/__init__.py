"""Measures spans, a row's own choices, evidence, long documents, shortlists and reranking."""
