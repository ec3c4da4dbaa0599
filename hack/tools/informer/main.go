// An in-cluster client for the tests of the node-local API. It runs client-go's informer on one core resource of
// its namespace, and prints a line for each thing that the informer tells it.
package main

import (
	"encoding/json"
	"flag"
	"fmt"
	"log"
	"os"

	core "k8s.io/api/core/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/cache"
)

func check[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func show(what string, object any) {
	if gone, ok := object.(cache.DeletedFinalStateUnknown); ok {
		object = gone.Obj
	}
	var content any
	switch it := object.(type) {
	case *core.ConfigMap:
		content = it.Data
	case *core.Pod:
		content = it.Status
	}
	fmt.Printf("%s %s %s\n", what, object.(meta.Object).GetName(), check(json.Marshal(content)))
}

func main() {
	resource := flag.String("resource", "configmaps", "configmaps or pods")
	encoding := flag.String("accept", runtime.ContentTypeJSON, "the only media type to accept")
	labels := flag.String("labels", "", "a label selector")
	page := flag.Int64("page", 0, "lists in pages of this size")
	flag.Parse()

	scheme := runtime.NewScheme()
	check(0, core.AddToScheme(scheme))
	config := check(rest.InClusterConfig())
	config.APIPath, config.GroupVersion = "/api", &core.SchemeGroupVersion
	config.ContentType, config.AcceptContentTypes = *encoding, *encoding
	config.NegotiatedSerializer = serializer.NewCodecFactory(scheme).WithoutConversion()
	namespace := string(check(os.ReadFile("/var/run/secrets/kubernetes.io/serviceaccount/namespace")))

	client := check(rest.RESTClientFor(config))
	source := cache.NewFilteredListWatchFromClient(client, *resource, namespace, func(options *meta.ListOptions) {
		options.LabelSelector = *labels
		// The API server does not page a list at version 0.
		if *page > 0 && options.Limit > 0 {
			options.Limit, options.ResourceVersion = *page, ""
		}
	})
	example := map[string]runtime.Object{"configmaps": &core.ConfigMap{}, "pods": &core.Pod{}}[*resource]
	informer := cache.NewSharedInformer(source, example, 0)
	handler := check(informer.AddEventHandler(cache.ResourceEventHandlerFuncs{
		AddFunc: func(object any) { show("add", object) },
		// A relist hands over every object, changed or not.
		UpdateFunc: func(old, object any) {
			if old.(meta.Object).GetResourceVersion() != object.(meta.Object).GetResourceVersion() {
				show("update", object)
			}
		},
		DeleteFunc: func(object any) { show("delete", object) },
	}))
	go informer.Run(nil)
	cache.WaitForCacheSync(nil, handler.HasSynced)
	fmt.Println("synced")
	select {}
}
