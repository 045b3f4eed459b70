// A known call chain in Go, on a goroutine's own stack. It ends in a loop, the vDSO or C.
package main

// void spin(void) { for (long i = 0; i < 1000000000; i++) __asm__ volatile(""); }
import "C"

import (
	"os"
	"time"
)

//go:noinline
func inner(n int) (sum int) {
	switch os.Args[1] {
	case "vdso":
		for i := 0; i < n/50; i++ {
			time.Now()
		}
	case "c":
		C.spin()
	default:
		for i := 0; i < n; i++ {
			sum ^= i * sum
		}
	}
	return
}

//go:noinline
func middle(depth int) int {
	var locals [40]int
	if depth > 1 {
		locals[depth%40] = middle(depth - 1)
	} else {
		locals[depth%40] = inner(600_000_000)
	}
	return locals[1]
}

//go:noinline
func outer(done chan int) {
	done <- middle(500)
}

func main() {
	done := make(chan int)
	go outer(done)
	<-done
}
