"""The paper layout of `report`: data sets and shots as columns, methods as rows, and training seeds averaged."""
