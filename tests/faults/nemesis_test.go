package faults

// What is done to the cluster. Every kind of fault comes once before any comes again.

import (
	"math/rand/v2"
	"slices"
	"syscall"
	"time"
)

type fault struct {
	name string
	// Returns what undoes it, besides mending the network.
	begin func(c *cluster, victim *node) func()
}

func (f fault) isEnding() bool {
	return slices.ContainsFunc(endings, func(other fault) bool { return other.name == f.name })
}

func restartAfter(signal syscall.Signal) func(*cluster, *node) func() {
	return func(c *cluster, victim *node) func() {
		c.end(victim, signal)
		return func() { c.start(victim) }
	}
}

func partition(cut func(c *cluster, victim, other *node)) func(*cluster, *node) func() {
	return func(c *cluster, victim *node) func() {
		for _, other := range c.nodes {
			if other != victim {
				cut(c, victim, other)
			}
		}
		return func() {}
	}
}

var dialsOnly = []string{"ipproto", "tcp", "dport", peerPort}

var isolation = fault{"isolate", partition(func(c *cluster, victim, other *node) {
	c.cut(victim, other)
	c.cut(other, victim)
})}

var blackout = fault{"kill -9 everyone, not only", func(c *cluster, _ *node) func() {
	for _, n := range c.nodes {
		c.must(n.server.Process.Kill())
	}
	for _, n := range c.nodes {
		c.end(n, syscall.SIGKILL)
		c.start(n)
	}
	return func() {}
}}

var allFaults = slices.Concat(endings, []fault{blackout}, disturbances)

// These end the victim's process.
var endings = []fault{
	{"kill -9", restartAfter(syscall.SIGKILL)},
	{"SIGTERM", restartAfter(syscall.SIGTERM)},
}

// These end no process.
var disturbances = []fault{
	isolation,
	{"SIGSTOP", func(c *cluster, victim *node) func() {
		c.must(victim.server.Process.Signal(syscall.SIGSTOP))
		return func() { c.must(victim.server.Process.Signal(syscall.SIGCONT)) }
	}},
	{"drop every packet from", partition(func(c *cluster, victim, other *node) { c.cut(victim, other) })},
	// A node sends on connections that it opens, so with these its messages go one way only.
	{"mute", partition(func(c *cluster, victim, other *node) { c.cut(victim, other, dialsOnly...) })},
	{"deafen", partition(func(c *cluster, victim, other *node) { c.cut(other, victim, dialsOnly...) })},
	{"cut one path of", func(c *cluster, victim *node) func() {
		other := c.nodes[0]
		if other == victim {
			other = c.nodes[1]
		}
		c.cut(victim, other)
		c.cut(other, victim)
		return func() {}
	}},
}

func (c *cluster) torment(faults []fault, length time.Duration, random *rand.Rand) {
	began := time.Now()
	for time.Since(began) < length {
		for _, choice := range random.Perm(len(faults)) {
			time.Sleep(time.Duration(500+random.IntN(1000)) * time.Millisecond)
			victim := c.leader(random)
			if random.IntN(4) == 0 {
				victim = c.nodes[random.IntN(len(c.nodes))]
			}
			if faults[choice].isEnding() && victim == c.spared {
				victim = c.nodes[(slices.Index(c.nodes, victim)+1+random.IntN(len(c.nodes)-1))%len(c.nodes)]
			}
			c.t.Logf("%5.1f s: %s %s", time.Since(began).Seconds(), faults[choice].name, victim.name)
			undo := faults[choice].begin(c, victim)
			time.Sleep(time.Duration(1000+random.IntN(2000)) * time.Millisecond)
			c.heal()
			undo()
		}
	}
	c.waitUntilHealthy()
}
