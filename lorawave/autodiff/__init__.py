"""Derives a kernel's backward pass, as more kernels.

tensors    a graph of whole tensors, without loops
lift       puts a traced kernel in that form
shifts     finds the maxima that cancel, as in a softmax
reverse    differentiates the graph
spans      turns bounds from memory round, for the gradients' loops
schedule   divides the gradients among kernels
emit       writes each of those as a traced program
derived    ties these together, and makes kernels of the programs
"""
