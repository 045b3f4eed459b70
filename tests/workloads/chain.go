// A known call chain in Go, on a goroutine's own stack.
package main

//go:noinline
func inner(n int) (sum int) {
	for i := 0; i < n; i++ {
		sum ^= i * sum
	}
	return
}

//go:noinline
func middle(n int) int {
	var locals [40]int
	locals[n%40] = inner(n)
	return locals[1]
}

//go:noinline
func outer(done chan int) {
	done <- middle(600_000_000)
}

func main() {
	done := make(chan int)
	go outer(done)
	<-done
}
